"""Batches as tf.data datasets. No other part of the loaders imports TensorFlow."""
