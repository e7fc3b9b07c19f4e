"""Sliding windows, stitching and scores."""
