"""The cost model: the time of each way to solve a batch, from its shapes and a device's profile."""
