"""Thin layers that hand a batch maker's batches to a framework."""
