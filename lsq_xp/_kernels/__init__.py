"""Kernel ridge regression: exact, through a finite embedding, or on a few centres."""
