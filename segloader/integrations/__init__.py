"""segloader inside other training frameworks."""
