"""What each route through the first rung does, counted in the units that a profile prices."""

import math
from typing import NamedTuple

from lsq_xp._cost.sizes import Sizes, Traits
from lsq_xp._cuda.source import Arrangement, arrange
from lsq_xp._fused import scope
from lsq_xp._problem import Method


class Work(NamedTuple):
    """Arithmetic is in multiply-adds of float64, so one of float32 counts as a half."""

    launch: float = 0  # an array operation
    matrix: float = 0  # one matrix of a stack, in a library call
    byte: float = 0  # through an elementwise operation
    read: float = 0  # a byte of a matrix that multiplies a few vectors
    gram: float = 0  # arithmetic in a symmetric product
    product: float = 0  # in a general one
    factor: float = 0  # in a Cholesky factor and its inverse
    entry: float = 0  # of that factor, whose small blocks run far below the rate of a product
    reflect: float = 0  # arithmetic in QR
    reflected: float = 0  # an element that goes through QR
    kernel_start: float = 0  # a share of loading the kernels
    kernel_task: float = 0  # a call to one
    kernel_element: float = 0  # one pass of it over one element
    kernel_gram: float = 0  # arithmetic in its register tiles
    kernel_product: float = 0  # in its other loops
    kernel_spill: float = 0  # arithmetic on more than fits in the second-level cache


# Array operations in the Gram rung: for a call, a piece, a block of a pass, 48 rows of a factor.
CALL_LAUNCHES, PIECE_LAUNCHES, BLOCK_LAUNCHES, FACTOR_LAUNCHES = 40, 100, 12, 24
QR_LAUNCHES = 250
# Above this order even well-conditioned float32 data need the closer estimate of their condition.
ITERATED_ORDER = 128
# The CPU kernels work on about this many problems at once, in a cache of this many elements each.
LANES, CACHE = 8, 2**14
# Elements that a CPU kernel needs before it starts a second thread.
THREADED = 2**17
# The outer products of a shared design may take this many elements, or as many as its weights.
OUTER_PRODUCTS = 2**23


def cuda_arrangement(sizes: Sizes) -> Arrangement | None:
    constant = sizes.stats and not sizes.intercept  # a last target, for R**2
    return arrange(sizes.bits, sizes.rows, sizes.columns, sizes.targets + constant)


def takes(route: str, sizes: Sizes, method: Method) -> bool:
    """Whether a route can solve this batch in this form."""
    match route:
        case "qr":
            return method == sizes.natural
        case "shared" if method == "primal":
            room = max(OUTER_PRODUCTS, sizes.sharers * sizes.rows)
            fits = sizes.natural == method and sizes.rows * sizes.columns**2 <= room
            return sizes.designs == 1 and sizes.reweighted and fits
        case "shared":
            return sizes.designs == 1 and sizes.reweighted
        case "batch":
            return scope.batch_takes(sizes, method)
        case "sweep":
            return scope.sweep_takes(sizes, method)
        case "cuda":
            return method == "primal" and not sizes.is_complex and bool(cuda_arrangement(sizes))
    return True


def count(route: str, sizes: Sizes, method: Method, traits: Traits) -> Work:
    """The work of solving and refining once."""
    if route in ("batch", "sweep", "cuda"):
        return _kernel(route, sizes, method)
    work = (_qr if route == "qr" else _portable)(route, sizes, method, traits)
    width = sizes.bits / 64 * (4 if sizes.is_complex else 1)
    names = "gram", "product", "factor", "reflect"
    return work._replace(**{name: getattr(work, name) * width for name in names})


def _pieces(route: str, sizes: Sizes, method: Method, traits: Traits) -> int:
    return math.ceil(sizes.count / max(traits.piece // sizes.held(route, method), 1))


def _portable(route: str, sizes: Sizes, method: Method, traits: Traits) -> Work:
    order, length = sizes.sides(method)
    problems, elements, targets = sizes.count, order * length, sizes.targets
    pieces, shared = _pieces(route, sizes, method, traits), route == "shared"
    # The problems of a piece share one matrix A, unless their weights differ.
    designs = problems if sizes.reweighted and not shared else max(sizes.designs, pieces)
    passes = 2 if method == "primal" else 3
    copies = 0 if shared else (2 * sizes.weighted + sizes.intercept) * passes + sizes.intercept
    blocks = math.ceil(designs / pieces * elements / traits.piece)

    gram, product = (
        designs * order * elements / 2,
        problems * targets * (3 * elements + 4 * order**2),
    )
    vectors = 8 * order + (6 if method == "primal" else 2) * length
    moved = designs * elements * copies + problems * targets * vectors
    read = 4 * designs * elements + 5 * problems * order**2
    if shared:
        outer = order * elements * (method == "primal")
        gram, product = order * elements / 2 * (method == "dual"), product + problems * outer
        moved += problems * ((2 + 3 * sizes.intercept) * order**2 + 12 * sizes.rows)
        moved, read = moved + 4 * elements + 2 * outer, read + pieces * outer
    if sizes.stats:
        product += problems * (targets * elements + order * sizes.columns**2)
        moved += designs * elements * copies + 4 * problems * targets * sizes.columns**2
        moved += 6 * problems * (targets + 1) * sizes.rows  # the norms of y and of its residual
        read += 2 * designs * elements
    # Power iteration: nine products with a pair of vectors.
    iterated = sizes.bits == 32 and method == sizes.natural and order > ITERATED_ORDER
    read += iterated * 18 * problems * order**2
    called = order > traits.unrolled
    return Work(
        launch=CALL_LAUNCHES * (1 + shared)
        + pieces * (PIECE_LAUNCHES * (1 + iterated) + passes * blocks * BLOCK_LAUNCHES)
        + pieces * FACTOR_LAUNCHES * (order // 48),
        matrix=called * (6 * problems + 4 * designs),
        byte=moved * sizes.item,
        read=read * sizes.item,
        gram=gram,
        product=product,
        factor=problems * order**3 / 3,
        entry=called * problems * order * min(order, 96 + order / 4),
    )


def _qr(route: str, sizes: Sizes, method: Method, traits: Traits) -> Work:
    order, length = sizes.sides(method)
    problems, elements, targets = sizes.count, order * length, sizes.targets
    pieces = _pieces(route, sizes, method, traits)
    designs = problems if sizes.reweighted else max(sizes.designs, pieces)
    # A few targets ride along with the design. Otherwise Q is formed, and multiplies them once.
    rides = method == "primal" and targets <= order
    reflected = (designs * length + 2 * problems * order) * (order + rides * targets) * (2 - rides)
    wider = max(traits.careful / sizes.bits, 1)  # all but the product with many targets
    copied = problems * targets * (length * (rides or sizes.weighted) + 12 * order)
    return Work(
        launch=pieces * QR_LAUNCHES * math.ceil(designs / pieces * elements / traits.piece),
        matrix=12 * problems,
        byte=(4 * designs * elements + 12 * problems * order**2 + copied) * sizes.item * wider,
        read=problems * targets * length * sizes.item,
        product=problems * (targets * (elements + wider * order**2) + 2 * wider * order**3),
        entry=problems * order * min(order, 96 + order / 4),
        reflect=reflected * order * wider,
        reflected=reflected,
    )


def _kernel(route: str, sizes: Sizes, method: Method) -> Work:
    order, length = sizes.sides(method)
    elements, targets = sizes.rows * (sizes.columns + sizes.targets), sizes.targets
    problems, standardised = sizes.count, sizes.weighted + sizes.intercept
    gram: float = (order + 3) // 4 * ((order + 3) // 4 + 1) * 8 * length  # in tiles of 4 x 4
    factor, solves = order**3 / 3 + 6 * order**2, targets * 4 * (order * length + order**2)
    touched, tasks, resident, extra = (1 + standardised) * elements, 1.0, elements, Work()
    reread = 1 / 4  # of the Gram matrix's arithmetic, the share that waits for memory
    if route == "cuda":  # the registers hold the Gram matrix, and the data are read once
        width = sizes.bits / 64
        arithmetic = problems * (order**2 * length / 2 + factor + solves) * width
        return Work(
            kernel_task=1, kernel_element=problems * elements * width, kernel_gram=arithmetic
        )
    if route == "sweep":  # the factor and the rest of the rung are portable
        passes = 2 + sizes.intercept + 2 * sizes.stats
        touched, tasks = touched * passes, passes * (1 + problems / 8)
        resident, factor, reread = 64 * order, 0, 1.0
        extra = Work(launch=PIECE_LAUNCHES, entry=problems * order**2)
    else:
        problems = math.ceil(problems / LANES) * LANES
        if method == "dual" and sizes.designs == 1 < sizes.sharers:
            gram = 2 * LANES * gram / problems + 4 * order**2
        solves += sizes.stats * (2 * order**3 + (targets + 1) * elements)
    serial = sizes.count * elements <= THREADED or (route == "batch" and problems == LANES)
    problems *= 1 + serial
    spilled = max(0, 1 - CACHE / (resident + 3 * order**2))
    return extra._replace(
        kernel_start=1,
        kernel_task=tasks,
        kernel_element=problems * (touched + 8 * order * targets),
        kernel_gram=problems * gram,
        kernel_product=problems * (factor + solves),
        kernel_spill=problems * (gram * reread + factor + solves + 4 * touched) * spilled,
    )
