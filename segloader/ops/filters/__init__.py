"""Filters of `scipy.ndimage`, on torch and TensorFlow tensors."""
