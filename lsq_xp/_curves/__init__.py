"""Fits of y against one variable x: series in, curves out."""
