"""Nonlinear fits: Levenberg-Marquardt, with every step from the linear core."""
