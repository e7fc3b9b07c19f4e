"""The way of a new scan through a `Segmenter`."""
