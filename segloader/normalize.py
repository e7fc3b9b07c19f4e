"""Normalisers. Their statistics come from the whole volume or data set, never from the patch."""

from segloader.spec.normalisers import CT, HistogramMatch, Mask, Quantiles, Window, ZScore

__all__ = ["CT", "HistogramMatch", "Mask", "Quantiles", "Window", "ZScore"]
