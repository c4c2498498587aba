"""The fused CUDA kernel for the first rung of the ladder, and its launch through CuPy."""
