"""The built-in prices, in seconds. `python -m benchmarks.fit_profile` prints the measured ones."""

from lsq_xp._cost.work import Work

_NUMPY = Work(
    launch=2e-06, matrix=1.5e-07, byte=1.3e-10, read=6.9e-11, gram=4.4e-11, product=2.6e-11,
    factor=1.4e-11, entry=1.7e-08, reflect=7.3e-11, reflected=4.1e-09, kernel_start=0.002,
    kernel_task=0.00019, kernel_element=2.7e-10, kernel_gram=5.7e-11, kernel_product=4.2e-11,
    kernel_spill=6.7e-12,
)  # fmt: skip
# Its `reflect` is from one long problem, 20,000 x 300, since small trials hardly depend on it.
_JAX = Work(
    launch=1.2e-07, matrix=1.1e-09, byte=2.5e-11, read=5.5e-11, gram=8e-11, product=7.1e-11,
    factor=3.4e-11, entry=3.6e-09, reflect=6.5e-11, reflected=4.7e-09,
)  # fmt: skip
# From the data sheet of an H100: 3 TB/s and 30 T multiply-adds a second, of which a library call
# reaches about half and a factorisation a small part. A launch from Python takes some 10 µs.
_GPU = Work(
    launch=1e-5, matrix=2e-9, byte=1e-12, read=7e-13, gram=1.3e-13, product=7e-14, factor=1e-12,
    entry=1e-10, reflect=2e-11, reflected=1e-10, kernel_task=1e-4, kernel_element=5e-12,
    kernel_gram=3e-13,
)  # fmt: skip

_MEASURED = True, "measured on two AMD EPYC cores"
_ESTIMATED = False, "estimated from the data sheet of an NVIDIA H100, not measured"
# For a library and a kind of device: whether it was measured, how, and the prices.
BUILT_IN = {
    ("numpy", "cpu"): (*_MEASURED, _NUMPY),
    ("jax", "cpu"): (*_MEASURED, _JAX),
    ("other", "cpu"): (False, "estimated from NumPy's, not measured", _NUMPY),
    ("jax", "gpu"): (*_ESTIMATED, _GPU._replace(launch=1e-6)),  # XLA fuses most operations
    ("other", "gpu"): (*_ESTIMATED, _GPU),
}
