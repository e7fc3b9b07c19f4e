"""Normalisers. Their statistics come from the whole volume or data set, never from the patch."""

from segloader.spec.normalisers import CT, PET, HistogramMatch, Mask, Quantiles, Window, ZScore

__all__ = ["CT", "PET", "HistogramMatch", "Mask", "Quantiles", "Window", "ZScore"]
