"""Decoded cases on disk, and the store through which loaders read them."""
