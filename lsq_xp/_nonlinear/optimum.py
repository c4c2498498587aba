"""From a batch and a model to the fitted parameters, with their derivatives and statistics."""

from functools import partial
from typing import NamedTuple

from lsq_xp._backends.base import Backend
from lsq_xp._nonlinear import marquardt
from lsq_xp._nonlinear.curve import Curve, Data, Model, inward, outward
from lsq_xp._nonlinear.step import Settings, jacobian, linear_options
from lsq_xp._problem import Array, Options, Problem, Statistics, tree_map
from lsq_xp._solver import ladder
from lsq_xp._solver.arrays import nonzero, norm, padded
from lsq_xp._solver.limits import epsilon
from lsq_xp._status import INVALID_DATA, NO_DATA, OK

# Each Newton step from the optimum, with its Hessian held fixed, makes one more derivative right.
ORDERS = 2


class Optimum(NamedTuple):
    params: Array  # (B, 1, P, 1)
    status: Array  # (B, 1, 1, 1), as is the next
    steps: Array
    stats: Statistics | None


def default_tol(eps: float) -> float:
    return max(epsilon(64) ** 0.5, 64 * eps)


def find(
    backend: Backend, options: Options, model: Model, settings: Settings, data: Data,
    *, traced: bool = False,
) -> Optimum:  # fmt: skip
    """`traced` says that the model closes over arrays that may be differentiated."""
    xp = backend.xp
    state = marquardt.minimise(backend, options, model, settings, tree_map(backend.constant, data))
    failed = (state.status == INVALID_DATA) | (state.status == NO_DATA)
    params = backend.constant(state.params)
    newton, ok = (
        partial(_newton, backend, options, model),
        backend.cast(state.status == OK, params.dtype),
    )
    if traced:
        params = backend.with_derivative(params, lambda own: own, newton(data, params, ok))
    else:
        params = backend.with_derivative(params, newton, data, params, ok)
    stats = None
    if options.stats:
        inputs = *data, params, state.probe, failed
        size = backend.piece if backend.compiles else marquardt.piece_size(backend, data)
        stats = backend.in_pieces(partial(_statistics, backend, options, model), inputs, size)
    return Optimum(xp.where(failed, xp.nan, params), state.status, state.steps, stats)


def _only(backend: Backend, wanted: Array, data: Data) -> Data:
    """The other problems lose their rows, so that nothing of theirs reaches a derivative."""
    xp = backend.xp
    weights = xp.ones_like(data.y) if data.weights is None else data.weights
    return data._replace(weights=xp.where(wanted, weights, 0.0))


def _newton(
    backend: Backend, options: Options, model: Model, data: Data, optimum: Array, ok: Array
) -> Array:
    """The optimum again, as a function of the data: where the gradient of the cost stays zero."""
    xp, count = backend.xp, optimum.shape[-2]
    curve = Curve(backend, options, model, _only(backend, ok > 0, data))
    params, ok = (backend.constant(inward(backend, array)) for array in (optimum, ok))
    params = xp.where(xp.isfinite(params), params, 1.0)
    assert model.slopes is not None
    slopes, free = model.slopes, (ok > 0) & (params == params)
    # A sample whose slopes are zero times infinity does not depend on the parameters.
    first = backend.constant(slopes(curve.x, params, curve.values(params)))
    regular = xp.all(xp.isfinite(first), axis=0)
    if not backend.certainly(regular := regular[:, None, :, None]):
        data = data._replace(X=xp.where(regular, data.X, xp.nan))
        curve = Curve(
            backend, options, model, _only(backend, regular & (outward(backend, ok) > 0), data)
        )
    if curve.lower is not None:  # a parameter at a bound follows the bound
        free = free & (params > curve.lower) & (params < curve.upper)
        params = xp.where(params <= curve.lower, curve.lower, params)
        params = xp.where(params >= curve.upper, curve.upper, params)
    fixed = backend.constant(params)
    unit = backend.constant(1 / nonzero(backend, norm(backend, curve.weighted(first), -1)))

    def downhill(params: Array) -> Array:
        values = curve.values(params)
        columns = curve.weighted(slopes(curve.x, params, values)) * unit
        return xp.where(free, backend.row_products(columns, curve.residual(values)), 0.0)

    identity, zero = backend.eye(count, params.dtype), xp.zeros_like(fixed[0, ...])

    def along(j: int, distance: Array) -> Array:
        return downhill(fixed + identity[:, j, None, None] * unit * distance)

    hessian = -xp.concat([backend.slope(partial(along, j), zero) for j in range(count)], axis=-1)
    both = outward(backend, free) & outward(backend, free).mT
    inverse = backend.inverse(xp.where(both, backend.constant(outward(backend, hessian)), identity))
    inverse = xp.where(xp.isfinite(inverse), inverse, 0.0)
    for _ in range(ORDERS):
        change = backend.multiply(inverse, outward(backend, downhill(params)))
        params = params + xp.where(free, unit * inward(backend, change), 0.0)
    return outward(backend, params)


def _statistics(
    backend: Backend, options: Options, model: Model, inputs: tuple[Array, ...]
) -> Statistics:
    xp, (*arrays, params, probe, failed) = backend.xp, inputs
    curve = Curve(backend, options, model, _only(backend, ~failed, Data(*arrays)))
    params, probe = (
        inward(backend, xp.where(xp.isfinite(params), params, 1.0)),
        inward(backend, probe),
    )
    values = curve.values(params)
    columns = jacobian(curve, params, values, probe).columns / nonzero(backend, curve.roots)
    X, y, weights = outward(backend, columns).mT, curve.y[:, None, :, None], curve.design.weights
    if (count := X.shape[-1]) > X.shape[-2]:  # absent rows keep the problem tall
        X, y, weights = (
            padded(backend, a, count)
            for a in (X, y, xp.ones_like(y) if weights is None else weights)
        )
    residual = norm(backend, curve.residual(values), -1)[:, None, None, :]
    linear = linear_options(options, model)
    stats = ladder.solve(backend, linear, Problem(X, y, weights), residual).stats
    assert stats is not None
    return stats
