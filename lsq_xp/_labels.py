"""pandas labels. Data are read by position, which is ambiguous if the labels say otherwise."""

from typing import Any, TypeVar

T = TypeVar("T")


def _labels(value: Any, axis: int) -> Any:
    return value.axes[axis if value.ndim == 2 else 0] if hasattr(type(value), "iloc") else None


def _reordered(first: Any, second: Any) -> bool:
    return (
        (len(first), first.nlevels) == (len(second), second.nlevels)
        and not first.equals(second)
        and bool(first.isin(second).all() and second.isin(first).all())
        and not first.astype(object).equals(second.astype(object))  # only their dtypes may differ
    )


def check_samples(axis: int, **values: Any) -> None:
    """Refuse arguments with the same labels in another order. `axis` is that of a table."""
    labelled = [(name, own) for name, v in values.items() if (own := _labels(v, axis)) is not None]
    for name, own in labelled[1:]:
        if _reordered(labelled[0][1], own):
            raise ValueError(
                f"{labelled[0][0]} and {name} have the same labels in a different order. Align "
                f"them with reindex, or pass {name}.to_numpy() to pair them by position."
            )


def remembering(fit: T, X: Any) -> T:
    """The fit, with the labels of the columns of X. They are no field, so JAX never sees them."""
    if (own := _labels(X, 1)) is not None:
        object.__setattr__(fit, "_names", list(own))
    return fit


def check_columns(fit: Any, X: Any) -> None:
    names, own = getattr(fit, "_names", None), _labels(X, 1)
    if names and own is not None and list(own) != names and set(own) == set(names):
        raise ValueError(
            "X has the fitted columns in a different order. Select them in the order of the fit, "
            "or pass X.to_numpy() to read them by position."
        )
