"""The kernel's source for one dtype and number of columns, and how its threads are arranged."""

from collections.abc import Callable
from importlib import resources
from typing import Any, NamedTuple

from lsq_xp import _status
from lsq_xp._solver import limits

THREADS = 128
WARP = 32
# A column of the factor lives in one thread's registers, and a problem's columns in one warp.
MOST_COLUMNS = 32
MOST_TARGETS = 8
# Every device gives a block this much shared memory. With half, enough blocks run side by side to
# hide the time that each waits for its data.
SHARED_BYTES = 48 * 2**10
# Terms that one thread adds up in a row. Up to the second number its rounding is within contract.
FEW_TERMS, MOST_TERMS = 64, 128


class _Expression:
    """Records the operators applied to it as C, so that the tests in `limits` stand only there."""

    def __init__(self, text: str) -> None:
        self.text = text


def _operator(symbol: str) -> Callable[[_Expression, _Expression], _Expression]:
    return lambda left, right: _Expression(f"({left.text} {symbol} {right.text})")


for _name, _symbol in {
    "add": "+",
    "mul": "*",
    "truediv": "/",
    "le": "<=",
    "ge": ">=",
    "and": "&&",
}.items():
    setattr(_Expression, f"__{_name}__", _operator(_symbol))


def _macro(test: Callable[..., Any]) -> str:
    names = test.__code__.co_varnames[: test.__code__.co_argcount - 1]
    fields: list[Any] = [_Expression(f"limit_{field}") for field in limits.Limits._fields]
    body = test(*(_Expression(f"({name})") for name in names), limits.Limits(*fields))
    return f"#define {test.__name__.upper()}({', '.join(names)}) {body.text}"


def _lanes(columns: int) -> int:
    return 1 << (columns - 1).bit_length()


def source(bits: int, columns: int) -> str:
    constants = {
        "M": columns,
        "LANES": _lanes(columns),
        "THREADS": THREADS,
        "MAX_SOLVES": limits.MAX_SOLVES,
    }
    constants |= {
        name: getattr(_status, name) for name in ("OK", "INVALID_DATA", "NO_DATA", "DOUBTFUL")
    }
    lines = [f"typedef {'float' if bits == 32 else 'double'} T;"]
    lines += [f"constexpr int {name} = {value};" for name, value in constants.items()]
    lines += [_macro(limits.in_range), _macro(limits.trusted), _macro(limits.converged)]
    return "\n".join([*lines, resources.files("lsq_xp._cuda").joinpath("gram.cu").read_text()])


class Arrangement(NamedTuple):
    team: int  # threads to a problem
    pitch: int  # elements of shared memory to a row
    room: int  # and to a problem
    shared_bytes: int  # to a block


def arrange(bits: int, rows: int, columns: int, targets: int) -> Arrangement | None:
    """How the kernel takes problems of this shape, or `None` if they do not fit on the chip."""
    if columns > min(rows, MOST_COLUMNS) or targets > MOST_TARGETS:
        return None
    pitch = (columns + targets + 2) | 1  # odd, so that a column spreads over the banks
    needed = rows * pitch + columns * (columns + 2) + targets
    lanes = team = _lanes(columns)
    while True:
        room = needed + (team - needed) % WARP  # the teams of a warp start in different banks
        shared_bytes = (THREADS + THREADS // team * room) * bits // 8
        terms = rows * lanes / team
        if team == THREADS or (terms <= FEW_TERMS and shared_bytes <= SHARED_BYTES // 2):
            break
        team *= 2
    fits = shared_bytes <= SHARED_BYTES and terms <= MOST_TERMS
    return Arrangement(team, pitch, room, shared_bytes) if fits else None
