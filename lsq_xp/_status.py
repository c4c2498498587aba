"""What became of each problem, and the warning that counts the failures."""

from enum import IntEnum


class Status(IntEnum):
    """The outcome of one problem of a batch.

    Attributes
    ----------
    OK : 0
        The answer meets the accuracy contract.
    RANK_DEFICIENT : 1
        The data do not determine every coefficient. The answer is the one of least norm.
    INVALID_DATA : 2
        The problem holds NaN or infinity, a negative weight under tracing, or data outside a
        model's domain. The answer is NaN.
    NO_DATA : 3
        No row is usable. The answer is NaN.
    NOT_CONVERGED : 4
        An iteration stopped short of a minimum. The answer is the best point reached.
    """

    OK = 0
    RANK_DEFICIENT = 1
    INVALID_DATA = 2
    NO_DATA = 3
    NOT_CONVERGED = 4


class FitWarning(UserWarning):
    """Some problems of a call did not end with `Status.OK`."""


# Plain integers, which every array library and Numba take as scalars.
OK = int(Status.OK)
RANK_DEFICIENT = int(Status.RANK_DEFICIENT)
INVALID_DATA = int(Status.INVALID_DATA)
NO_DATA = int(Status.NO_DATA)
NOT_CONVERGED = int(Status.NOT_CONVERGED)
# A rung of the ladder cannot vouch for this problem. It never reaches the caller.
DOUBTFUL = -1
