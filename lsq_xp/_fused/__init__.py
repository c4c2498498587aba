"""Numba kernels for the first rung of the ladder on the CPU. Importing a module loads Numba."""
