"""The Numba kernels. They read tensors in place, by address, and hold no GIL.

Each takes `pieces`, one row of (address, length, kind, tensor, place in the tensor) for each stretch of memory.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from observer.measure.backends.numba import lanes
from observer.measure.backends.numba.lanes import FLOAT16, FLOAT32, WIDTH, inlined, item_size, kernel
from observer.summary import TOP_BUCKET, Floats, Ints

NEAR, FAR = 512, 8192  # bytes by which prefetching leads, into the first-level cache and the second
STREAMS = 4  # a core reads several stretches side by side faster than one
MOMENT_TILE = 16384  # values that share an origin for their moments, and are read again if one is not finite
COUNT_TILE = 1024  # values that stay in the first-level cache while they meet each edge
MOST_COUNTED = 1 << 31  # with one more piece, a count still fits 32 bits
FEW_VALUES = 1024  # up to here, reading a tensor again finds its buckets sooner than a search of the table
ZERO_MARK = 8192  # the place of bucket 0 among the bits that mark occupied buckets
FEW_EDGES = 24  # up to here, comparing a tile with each edge beats placing each value

Singles = NDArray[np.float32]


@inlined
def squares_of(address: int, length: int, kind: int) -> float:
    """The sum of squares of a stretch of memory. No float32 squares out of float64's range."""
    size, squares, stretch = item_size(kind), lanes.widen(lanes.splat(0.0)), length // (STREAMS * WIDTH) * WIDTH
    for row in range(0, stretch, WIDTH):
        for stream in range(STREAMS):
            at = address + (stream * stretch + row) * size
            lanes.prefetch(at + NEAR)
            wide = lanes.widen(lanes.load(at, kind))
            squares = squares + wide * wide
    total: float = lanes.total(squares)
    for rest in range(STREAMS * stretch, length):
        total += np.float64(lanes.load_one(address + rest * size, kind)) ** 2
    return total


@kernel
def sum_squares(pieces: Ints) -> Floats:
    """Each piece's sum of squares."""
    sums = np.empty(len(pieces))
    for index in range(len(pieces)):
        sums[index] = squares_of(pieces[index, 0], pieces[index, 1], pieces[index, 2])
    return sums


@inlined
def _scan(address: int, rows: int, kind: int, origin: float, table: Any, scratch: int) -> Any:
    """Moments about `origin`, extremes and zeros of `rows` vectors, counted by their top 16 bits.

    Sixteen bits are finer than a bucket, but need no shift: a count is one load and one increment.
    """
    size, zero, zeros, counters = item_size(kind), lanes.splat(0.0), 0, np.int64(table.ctypes.data)
    centre = lanes.widen(lanes.splat(origin))
    sums = squares = lanes.widen(zero)
    low, high = lanes.splat(np.inf), lanes.splat(-np.inf)
    for _ in range(rows):
        lanes.prefetch_far(address + FAR)
        lanes.prefetch(address + NEAR)
        values = lanes.load(address, kind)
        offsets = lanes.widen(values) - centre
        sums, squares = sums + offsets, squares + offsets * offsets
        low, high = lanes.lower(values, low), lanes.higher(values, high)
        blank = lanes.bit_count(lanes.equal(values, zero))
        zeros += blank
        if blank == WIDTH:  # increments of one counter wait for each other
            table[0] += WIDTH
        elif kind == FLOAT16:
            lanes.store(scratch, values)
            lanes.count(counters, scratch, 4)
        else:
            lanes.count(counters, address, size)
        address += WIDTH * size
    return lanes.total(sums), lanes.total(squares), lanes.lowest(low), lanes.highest(high), zeros


@kernel
def _summarize_tile(address: int, length: int, kind: int, table: Any, scratch: Singles) -> Any:
    """(zeros, nans, infs, min, max, mean, sum of squared deviations); the values are counted in `table`."""
    size, rows, spare = item_size(kind), length // WIDTH, np.int64(scratch.ctypes.data)
    origin = lanes.load_one(address, kind)
    # A constant kind gives each its own loop, free of branches.
    if kind == FLOAT32:
        sums, squares, low, high, zeros = _scan(address, rows, FLOAT32, origin, table, int(spare))
    elif kind == FLOAT16:
        sums, squares, low, high, zeros = _scan(address, rows, FLOAT16, origin, table, int(spare))
    else:
        sums, squares, low, high, zeros = _scan(address, rows, lanes.BFLOAT16, origin, table, int(spare))
    for index in range(rows * WIDTH, length):
        value = np.float32(lanes.load_one(address + index * size, kind))
        offset = np.float64(value) - np.float64(origin)
        sums, squares, zeros = sums + offset, squares + offset * offset, zeros + (value == 0)
        low, high = min(low, value), max(high, value)
        table[value.view(np.uint32) >> 16] += 1
    nans = infs = 0
    if not np.isfinite(squares):
        low, high = np.float32(np.inf), np.float32(-np.inf)
        for index in range(length):
            value = lanes.load_one(address + index * size, kind)
            nans, infs = nans + np.isnan(value), infs + np.isinf(value)
            if np.isfinite(value):
                low, high = min(low, value), max(high, value)
    return zeros, nans, infs, low, high, origin + sums / length, squares - sums * sums / length


@inlined
def _take(table: Any, key: int) -> Any:
    """Empty the four counters of one bucket."""
    count = np.int64(table[key]) + table[key + 1] + table[key + 2] + table[key + 3]
    table[key] = table[key + 1] = table[key + 2] = table[key + 3] = 0
    return count


@kernel
def _drain(table: Any, largest: float, finite: int, buckets: NDArray[np.int16], counts: Ints) -> int:
    """Move a table's finite counts into `buckets` and `counts`, in rising order; return how many are used.

    Goes inward from the largest magnitude until every value is found, so a small tensor costs little.
    """
    at_zero = _take(table, 0) + _take(table, 0x8000)
    left = finite - at_zero
    top = inner = min(int(np.float32(largest).view(np.int32) >> 18), TOP_BUCKET)
    while left > 0 and inner > 0:
        for key in range(4 * inner, 4 * inner + 4):
            left -= np.int64(table[key]) + np.int64(table[0x8000 + key])
        inner -= 1
    used, span = 0, top - inner
    for position in range(-span, span + 1):
        bucket = position + inner * np.sign(position)
        count = _take(table, 4 * abs(bucket) + (0x8000 if bucket < 0 else 0)) if bucket else at_zero
        if count and used < len(buckets):
            buckets[used], counts[used] = bucket, count
            used += 1
    return used


@kernel
def _drain_few(
    table: Any, address: int, length: int, kind: int, marks: Any, buckets: NDArray[np.int16], counts: Ints
) -> int:
    """As `_drain`, for a table that holds only the finite values at `address`. It leaves `marks` empty again."""
    size, one = item_size(kind), np.uint64(1)
    for index in range(length):
        pattern: Any = np.int64(np.float32(lanes.load_one(address + index * size, kind)).view(np.int32))
        magnitude = min((pattern & 0x7FFFFFFF) >> 18, TOP_BUCKET)
        mark = ZERO_MARK + (-magnitude if pattern < 0 else magnitude)
        marks[mark >> 6] |= one << np.uint64(mark & 63)
    used = 0
    for word in range(len(marks)):
        bits = marks[word]
        marks[word] = 0
        while bits:
            bucket = 64 * word + lanes.bit_count(np.int64((bits - one) & ~bits)) - ZERO_MARK
            bits &= bits - one
            count = _take(table, 4 * abs(bucket) + (0x8000 if bucket < 0 else 0))
            if bucket == 0:
                count += _take(table, 0x8000)
            if count and used < len(buckets):
                buckets[used], counts[used] = bucket, count
                used += 1
    return used


@kernel
def summarize(pieces: Ints) -> tuple[Ints, Floats, NDArray[np.int16], Ints]:
    """For each piece (zeros, nans, infs, length of its sketch) and (min, max, mean, spread); then the sketches.

    The extremes mean nothing unless a value is finite, and the moments unless all are.
    Neighbouring pieces of one tensor share a sketch, which the last of them gets. So memory does not grow with it.
    """
    tallies, figures = np.zeros((len(pieces), 4), np.int64), np.empty((len(pieces), 4))
    room = np.minimum(pieces[:, 1], 2 * TOP_BUCKET + 1).sum()
    buckets, counts, used = np.empty(room, np.int16), np.empty(room, np.int64), 0
    table, scratch = np.zeros(1 << 16, np.uint32), np.empty(WIDTH, np.float32)
    marks = np.zeros(2 * ZERO_MARK // 64, np.uint64)
    counted, largest = 0, 0.0  # of the finite values in the table
    for index in range(len(pieces)):
        address, length, kind = pieces[index, 0], pieces[index, 1], pieces[index, 2]
        low, high, mean, deviations = np.inf, -np.inf, 0.0, 0.0
        for done in range(0, length, MOMENT_TILE):
            more = min(MOMENT_TILE, length - done)
            tile = _summarize_tile(address + done * item_size(kind), more, kind, table, scratch)
            for column in range(3):
                tallies[index, column] += (tile[0], tile[1], tile[2])[column]
            low, high, gap = min(low, tile[3]), max(high, tile[4]), tile[5] - mean
            mean += gap * (more / (done + more))
            deviations += max(tile[6], 0.0) + gap * gap * done * more / (done + more)
        finite = length - tallies[index, 1] - tallies[index, 2]
        counted, largest = counted + finite, max(largest, abs(low), abs(high)) if finite else largest
        if index + 1 == len(pieces) or pieces[index + 1, 3] != pieces[index, 3] or counted >= MOST_COUNTED:
            if counted == finite == length and length <= FEW_VALUES:
                tallies[index, 3] = _drain_few(table, address, length, kind, marks, buckets[used:], counts[used:])
            else:
                tallies[index, 3] = _drain(table, largest, counted, buckets[used:], counts[used:])
            counted, largest = 0, 0.0
        used += tallies[index, 3]
        figures[index, 0], figures[index, 1] = low, high
        figures[index, 2], figures[index, 3] = mean, np.sqrt(deviations / length)
    return tallies, figures, buckets[:used].copy(), counts[:used].copy()


@inlined
def _stage(address: int, length: int, kind: int, tile: Singles) -> Any:
    """Decode values into `tile`, padded with NaN to whole vectors; return their extremes."""
    size, target = item_size(kind), np.int64(tile.ctypes.data)
    low, high = lanes.splat(np.inf), lanes.splat(-np.inf)
    whole = length - length % WIDTH
    for index in range(0, whole, WIDTH):
        lanes.prefetch_far(address + index * size + FAR)
        lanes.prefetch(address + index * size + NEAR)
        values = lanes.load(address + index * size, kind)
        lanes.store(target + 4 * index, values)
        low, high = lanes.lower(values, low), lanes.higher(values, high)
    if whole < length:
        for index in range(whole, whole + WIDTH):
            tile[index] = lanes.load_one(address + index * size, kind) if index < length else np.nan
        values = lanes.load(target + 4 * whole, FLOAT32)
        low, high = lanes.lower(values, low), lanes.higher(values, high)
    return lanes.lowest(low), lanes.highest(high)


@inlined
def _count_at_least(tile: Singles, rows: int, edge: float) -> int:
    address, bar, count = np.int64(tile.ctypes.data), lanes.splat(edge), 0
    for row in range(rows):
        count += lanes.bit_count(lanes.at_least(lanes.load(address + 4 * WIDTH * row, FLOAT32), bar))
    return count


@inlined
def _place(tile: Singles, rows: int, edges: Singles, cells: Ints) -> None:
    """Count a tile into many cells. Only values between the outer edges are looked at one by one."""
    address, last, beyond = np.int64(tile.ctypes.data), len(edges) - 1, 0
    floor, ceiling = lanes.splat(edges[0]), lanes.splat(edges[last])
    density = last / (np.float64(edges[last]) - np.float64(edges[0]))
    for row in range(rows):
        values = lanes.load(address + 4 * WIDTH * row, FLOAT32)
        above = lanes.at_least(values, ceiling)
        beyond += lanes.bit_count(above)
        inside = lanes.at_least(values, floor) ^ above
        while inside:
            value = tile[WIDTH * row + lanes.bit_count((inside & -inside) - 1)]
            inside &= inside - 1
            guess = (np.float64(value) - edges[0]) * density
            cell = min(int(guess), last - 1) if guess >= 0 else 0
            while value < edges[cell]:
                cell -= 1
            while value >= edges[cell + 1]:
                cell += 1
            cells[cell] += 1
    cells[last] += beyond


@kernel
def count_cells(pieces: Ints, starts: Ints, rows: Ints, edges: Singles, cells: Ints) -> None:
    """Add to `cells[r, k]` the finite values from `edges[r, k]` up to the next edge, if there is one.

    Tensor t is counted into the rows `rows[starts[t]:starts[t + 1]]`. Threads may share `cells`.
    """
    tile, width = np.empty(COUNT_TILE, np.float32), edges.shape[1]
    for index in range(len(pieces)):
        address, length, kind, tensor = pieces[index, 0], pieces[index, 1], pieces[index, 2], pieces[index, 3]
        wanted = rows[starts[tensor] : starts[tensor + 1]]
        counts = np.zeros((len(wanted), width), np.int64)
        for done in range(0, length, COUNT_TILE):
            more = min(COUNT_TILE, length - done)
            vectors = (more + WIDTH - 1) // WIDTH
            low, high = _stage(address + done * item_size(kind), more, kind, tile)
            infinite = _count_at_least(tile, vectors, np.inf) if high == np.inf else 0
            for query in range(len(wanted)):
                bounds, into = edges[wanted[query]], counts[query]
                first = max(np.searchsorted(bounds, low, side="right") - 1, 0)
                end = np.searchsorted(bounds, high, side="right")
                if end - first > FEW_EDGES:
                    _place(tile, vectors, bounds, into)
                else:
                    above = 0
                    for cell in range(end - 1, first - 1, -1):
                        reached = _count_at_least(tile, vectors, bounds[cell])
                        into[cell] += reached - above
                        above = reached
                into[width - 1] -= infinite
        for query in range(len(wanted)):
            for cell in range(width):
                if counts[query, cell]:
                    lanes.atomic_add(cells.ctypes.data + 8 * (wanted[query] * width + cell), counts[query, cell])
