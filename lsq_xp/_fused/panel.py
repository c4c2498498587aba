"""Moving a group of problems between the caller's arrays and the panel.

The panel holds `job.pitch` vectors for each row: the features, then the targets, then the weight.
A group is the problems `first` to `first + last`, one in each lane.
"""

from lsq_xp._fused import lanes
from lsq_xp._fused.job import Job, Operand, routine
from lsq_xp._fused.lanes import WIDTH, Lanes, Pointer, splat, sqrt, where


@routine
def load(
    panel: Pointer, pitch: int, source: Operand, start: int, stride: int, last: int, rows: int,
    columns: int,
) -> None:  # fmt: skip
    """Copy a matrix into each lane, from `start` bytes into `source` and `stride` bytes apart."""
    item = source.item
    outer, outer_bytes, outer_slots = rows, source.row, pitch
    inner, inner_bytes, inner_slots = columns, source.column, 1
    if columns == 1 or (outer_bytes == item and inner_bytes != item):
        outer, inner = inner, outer
        outer_bytes, inner_bytes = inner_bytes, outer_bytes
        outer_slots, inner_slots = inner_slots, outer_slots
    # A run is a stretch of evenly spaced elements. Rows that touch make a single run.
    runs, run = (1, outer * inner) if outer_bytes == inner * inner_bytes else (outer, inner)
    tiles = run // WIDTH if inner_bytes == item else 0
    wrap = outer_slots - inner * inner_slots
    slot, left = 0, inner
    for index in range(runs):
        address = source.address + start + index * outer_bytes
        for _ in range(tiles):
            if item == 8:
                tile = lanes.gather_tile64(address, stride, last)
            else:
                tile = lanes.gather_tile32(address, stride, last)
            address += WIDTH * item
            for lane in range(WIDTH):
                panel[slot] = tile[lane]
                left -= 1
                slot += inner_slots if left else inner_slots + wrap
                left = left if left else inner
        for _ in range(run - tiles * WIDTH):
            if item == 8:
                panel[slot] = lanes.gather64(address, stride, last)
            else:
                panel[slot] = lanes.gather32(address, stride, last)
            address += inner_bytes
            left -= 1
            slot += inner_slots if left else inner_slots + wrap
            left = left if left else inner


@routine
def store(target: Operand, first: int, last: int, row: int, column: int, value: Lanes) -> None:
    """Write one floating-point entry of each problem of the group."""
    address = target.address + first * target.problem + row * target.row + column * target.column
    if target.item == 8:
        lanes.scatter64(address, target.problem, last, value)
    else:
        lanes.scatter32(address, target.problem, last, value)


@routine
def weigh(job: Job, panel: Pointer, rows: int, live: Lanes) -> tuple[Lanes, Lanes]:
    """Zero the absent rows and their weights. Return the count of the others and their weight.

    `live` is 1 in the lanes that hold data, and 0 in the rest.
    """
    width, pitch, omit = job.columns + job.targets, job.pitch, job.omit
    weighted = job.weights.address != 0
    zero = splat(0.0)
    count = total = zero
    for i in range(rows):
        row = panel + i * pitch
        weight = row[width] * live if weighted else live
        usable = weight != 0.0
        if omit:
            usable &= weight == weight
            for j in range(width):
                usable &= row[j] == row[j]
            usable |= ~(weight >= 0.0) & (weight == weight)  # a negative weight must be noticed
        if lanes.any_lane(~usable):
            weight = where(usable, weight, zero)
            for j in range(width):
                row[j] = where(usable, row[j], zero)
        row[width] = weight
        count += where(usable, live, zero)
        total += weight
    return count, total


@routine
def standardise(job: Job, panel: Pointer, rows: int, shift: Pointer) -> None:
    """Replace each weight by its root, and multiply the shifted row by that."""
    width, pitch, weighted = job.columns + job.targets, job.pitch, job.weights.address != 0
    for i in range(rows):
        row = panel + i * pitch
        root = row[width]
        if weighted:
            root = sqrt(root)
            row[width] = root
        for j in range(width):
            row[j] = (row[j] - shift[j]) * root
