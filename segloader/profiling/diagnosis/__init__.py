"""Whether training waits for its data, why, and what would help."""
