"""Clocks and counters: what a stretch of time was spent on."""
