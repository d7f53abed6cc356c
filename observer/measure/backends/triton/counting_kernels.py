"""The Triton kernels that count: into the buckets of a sketch, between given edges, and the signs of units."""

# Triton reads annotations as it compiles, and its values have no static types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl

from observer.measure.backends import sketches
from observer.measure.backends.triton import shared_memory as shared
from observer.measure.backends.triton.pieces import (
    MOST_PIECES,
    THREADS,
    TILE,
    decode,
    find_piece,
    find_tensor,
    load_tile,
    locate,
    pointer_to,
)
from observer.record.data import MAX_BINS
from observer.summary import BUCKET_SHIFT

PARTIALS = tl.constexpr(9)  # of a piece: count, zeros, nans, infs, min, max, origin, and two sums about it
RESULTS = tl.constexpr(9)  # of a tensor: zeros, nans, infs, min, max, mean, deviations, start and end of its sketch
SLOTS, SLOT_BITS, SHIFT = tl.constexpr(sketches.SLOTS), tl.constexpr(sketches.SLOT_BITS), tl.constexpr(BUCKET_SHIFT)
NEAR = shared.WORDS  # places that are counted in shared memory: the buckets of magnitudes under 2**33
SWEEP = tl.constexpr(512)  # of those, the ones that are cleared or read at a time
STRETCH = tl.constexpr(4096)  # slots that are packed at a time
INFINITY = tl.constexpr(0x7F800000)
MOST_CELLS = tl.constexpr(MAX_BINS)
UNIT_ROWS, UNIT_COLUMNS = tl.constexpr(8), tl.constexpr(128)  # of a tile in which units are looked for
UNIT_HEIGHT = tl.constexpr(256)  # rows for each program


@triton.jit
def _slot(values):
    return (values.to(tl.int32, bitcast=True) >> SHIFT) & (SLOTS - 1)


@triton.jit
def _place(values):
    """The bucket's magnitude, then the sign, so that neighbouring threads meet different banks."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.minimum(((bits & 0x7FFFFFFF) >> SHIFT) * 2 + (bits < 0).to(tl.int32), NEAR - 1)


@triton.jit
def _scan_piece(pointer, begin, end, result, counts, KIND: tl.constexpr):
    """Write a piece's `PARTIALS`, and add its finite values to its tensor's `counts`.

    The main loop counts in shared memory, with no branch and no exchange between threads. Values of 2**33 and more,
    infinities and NaNs land in the table's last place, and only a piece that has some is read again.
    """
    near = shared.table()
    for first in range(0, NEAR, SWEEP):
        shared.clear(near + 4 * (first + tl.arange(0, SWEEP)))
    tl.debug_barrier()

    # Padding with the first value changes neither the extremes nor the moments about it. Counts are put right below.
    origin = decode(tl.load(pointer + begin), KIND)
    sums, squares = tl.zeros([THREADS], tl.float64), tl.zeros([THREADS], tl.float64)
    lows, highs = tl.full([THREADS], float("inf"), tl.float32), tl.full([THREADS], float("-inf"), tl.float32)
    blanks = tl.zeros([THREADS], tl.int32)
    for start in range(0, end, TILE):
        values = load_tile(pointer, start, begin, end, origin, KIND)
        offsets = values.to(tl.float64) - origin.to(tl.float64)
        sums += tl.sum(offsets, 1)
        squares += tl.sum(offsets * offsets, 1)
        lows, highs = tl.minimum(lows, tl.min(values, 1)), tl.maximum(highs, tl.max(values, 1))
        blanks += tl.sum((values == 0).to(tl.int32), 1)
        shared.increment(near + 4 * _place(values))
    tl.debug_barrier()

    for first in range(0, NEAR, SWEEP):
        place = first + tl.arange(0, SWEEP)
        counted = shared.fetch(near + 4 * place)
        slots = place // 2 + place % 2 * (SLOTS // 2)
        tl.atomic_add(counts + slots, counted.to(tl.int64), mask=(counted > 0) & (place < NEAR - 1), sem="relaxed")

    nans, infs = tl.zeros([THREADS], tl.int32), tl.zeros([THREADS], tl.int32)
    if shared.fetch(near + 4 * (NEAR - 1)) > 0:
        lows, highs = tl.full([THREADS], float("inf"), tl.float32), tl.full([THREADS], float("-inf"), tl.float32)
        for start in range(begin, end, THREADS):  # narrow tiles: wide atomics would take 32 KiB to rearrange
            places = start + tl.arange(0, THREADS)
            inside = places < end
            values = decode(tl.load(pointer + places, mask=inside), KIND)
            sizes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
            finite = inside & (sizes < INFINITY)
            nans += (inside & (sizes > INFINITY)).to(tl.int32)
            infs += (inside & (sizes == INFINITY)).to(tl.int32)
            lows = tl.minimum(lows, tl.where(finite, values, float("inf")))
            highs = tl.maximum(highs, tl.where(finite, values, float("-inf")))
            tl.atomic_add(counts + _slot(values), 1, mask=finite & (_place(values) == NEAR - 1), sem="relaxed")

    padded, size = tl.cdiv(end, TILE) * TILE - (end - begin), origin.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    surplus = tl.where(_place(origin) < NEAR - 1, padded, 0)  # the second read has no padding
    tl.atomic_add(counts + _slot(origin), -surplus.to(tl.int64), sem="relaxed")
    tl.store(result, end - begin)
    tl.store(result + 1, tl.sum(blanks) - tl.where(size == 0, padded, 0))
    tl.store(result + 2, tl.sum(nans))
    tl.store(result + 3, tl.sum(infs))
    tl.store(result + 4, tl.min(lows))
    tl.store(result + 5, tl.max(highs))
    tl.store(result + 6, origin)
    tl.store(result + 7, tl.sum(sums))
    tl.store(result + 8, tl.sum(squares))


@triton.jit(do_not_specialize=["first_row", "rows"])
def scan(table, first_row, rows, partials, counts, KIND: tl.constexpr):
    """Write each piece's row of `partials`, and count its values in its tensor's row of `counts`."""
    tensor, number = find_tensor(table, first_row, rows)
    pointer, begin, end, _ = find_piece(table, tensor, number, KIND)
    result = partials + PARTIALS * tl.program_id(0)
    _scan_piece(pointer, begin, end, result, counts + (tensor - first_row) * SLOTS, KIND)


@triton.jit
def _column_signs(pointer, columns, width, first, last, KIND: tl.constexpr):
    """For some columns, over rows `first` to `last`: 2 if a value is positive or NaN, else 1 if one is negative."""
    signs = tl.zeros([UNIT_ROWS, UNIT_COLUMNS], tl.int32)
    for start in range(0, (last - first).to(tl.int32), UNIT_ROWS):
        rows = first + start + tl.arange(0, UNIT_ROWS)[:, None]
        inside = (rows < last) & (columns < width)[None, :]
        values = decode(tl.load(pointer + rows * width + columns[None, :], mask=inside), KIND)
        signs = tl.maximum(signs, tl.where(inside & (values != 0), tl.where(values < 0, 1, 2), 0))
    return tl.max(signs, 0)


@triton.jit
def _mark_units(pointer, number, height, units, length, marks, enough, KIND: tl.constexpr):
    """Set the `Signs` that one block of a tensor shows. It has `height` rows of `units` times `length` values."""
    width = units * length
    across = tl.cdiv(width, UNIT_COLUMNS)
    columns, first = number % across * UNIT_COLUMNS + tl.arange(0, UNIT_COLUMNS), number // across * UNIT_HEIGHT
    # The tensor's first rows, which are in the cache, settle most living units.
    signs = _column_signs(pointer, columns, width, first * 0, tl.minimum(height, 2 * UNIT_ROWS), KIND)
    if tl.min(tl.where(columns < width, signs, enough)) < enough:
        rest = _column_signs(pointer, columns, width, first, tl.minimum(height, first + UNIT_HEIGHT), KIND)
        signs = tl.maximum(signs, rest)
    marks += columns // length
    tl.store(marks, 1, mask=signs > 0)  # programs that share a unit all write the same
    tl.store(marks + units, 1, mask=signs > 1)


_NUMBERS = ["address", "size", "piece", "pieces", "first_partial", "slot", "units", "length", "first_mark", "enough"]


@triton.jit(do_not_specialize=_NUMBERS)
def scan_activation(
    address: tl.int64,
    size: tl.int64,
    piece: tl.int64,
    pieces,
    partials,
    first_partial,
    counts,
    slot,
    units: tl.int64,
    length: tl.int64,
    marks,
    first_mark,
    enough,
    KIND: tl.constexpr,
):
    """Scan one tensor into row `slot` of `counts`, with no table to upload. Programs past its `pieces` mark its units.

    A unit is looked at until it shows the sign `enough`.
    """
    program = tl.program_id(0)
    address, size, piece = (
        address.to(tl.int64),
        size.to(tl.int64),
        piece.to(tl.int64),
    )  # the interpreter may narrow them
    if program < pieces:
        pointer, begin, end, _ = locate(address, size, piece, program, KIND)
        _scan_piece(pointer, begin, end, partials + PARTIALS * (first_partial + program), counts + slot * SLOTS, KIND)
    else:
        number, height = (program - pieces).to(tl.int64), size // (units * length)
        _mark_units(pointer_to(address, KIND), number, height, units, length, marks + first_mark, enough, KIND)


@triton.jit
def _by_bucket(counts, first):
    """A stretch of counts in the order of rising buckets. Bucket 0, in the middle, has a slot for each sign."""
    buckets = first - SLOTS // 2 + tl.arange(0, STRETCH)
    slots = tl.where(buckets < 0, SLOTS // 2 - buckets, buckets)
    return tl.load(counts + slots, mask=slots < SLOTS, other=0) + tl.where(
        buckets == 0, tl.load(counts + SLOTS // 2), 0
    )


@triton.jit
def _pack(counts, entries, room, used):
    """Move a table's occupied buckets to `entries`, and leave it empty; give their start and end there.

    An entry is a count, shifted left by `SLOT_BITS`, plus its bucket, plus half of `SLOTS`.
    """
    occupied = tl.zeros([STRETCH], tl.int32)
    for first in range(0, SLOTS, STRETCH):
        occupied += (_by_bucket(counts, first) > 0).to(tl.int32)
    start = tl.atomic_add(used, tl.sum(occupied).to(tl.int64), sem="relaxed")
    end = start
    for first in range(0, SLOTS, STRETCH):
        counted = _by_bucket(counts, first)
        taken = (counted > 0).to(tl.int32)
        places = end + tl.cumsum(taken) - 1
        entry = (counted << SLOT_BITS) + first + tl.arange(0, STRETCH)
        tl.store(entries + places, entry, mask=(counted > 0) & (places < room))
        end += tl.sum(taken)
    tl.debug_barrier()
    for first in range(0, SLOTS, STRETCH):
        tl.store(counts + first + tl.arange(0, STRETCH), 0)
    return start, end


@triton.jit(do_not_specialize=["first_row", "room"])
def merge(spans, first_row, partials, counts, results, entries, room, used):
    """One program for each scanned tensor: merge its pieces into its `RESULTS`, and pack its sketch.

    A row of `spans` has where its pieces start and end in `partials`, and its row of `counts`, or -1 to pack none.
    """
    tensor = first_row + tl.program_id(0)
    first, after, slot = tl.load(spans + 3 * tensor), tl.load(spans + 3 * tensor + 1), tl.load(spans + 3 * tensor + 2)
    pieces = first + tl.arange(0, MOST_PIECES)
    piece, real = partials + PARTIALS * pieces, pieces < after
    result = results + RESULTS * tensor
    for column in tl.static_range(3):
        tl.store(result + column, tl.sum(tl.load(piece + 1 + column, mask=real, other=0.0)))
    tl.store(result + 3, tl.min(tl.load(piece + 4, mask=real, other=float("inf"))))
    tl.store(result + 4, tl.max(tl.load(piece + 5, mask=real, other=float("-inf"))))

    # About the tensor's first value, the mean of a constant tensor is exactly that constant.
    origin = tl.load(partials + PARTIALS * first + 6)
    lengths, sums = tl.load(piece, mask=real, other=0.0), tl.load(piece + 7, mask=real, other=0.0)
    shifts = sums / tl.maximum(lengths, 1.0)
    within = tl.maximum(tl.load(piece + 8, mask=real, other=0.0) - sums * shifts, 0.0)
    means = tl.load(piece + 6, mask=real, other=0.0) - origin + shifts
    mean = tl.sum(lengths * means) / tl.sum(lengths)
    tl.store(result + 5, origin + mean)
    tl.store(result + 6, tl.sum(within + lengths * (means - mean) * (means - mean)))

    start, end = first * 0, first * 0
    if slot >= 0:
        start, end = _pack(counts + slot * SLOTS, entries, room, used)
    tl.store(result + 7, start)
    tl.store(result + 8, end)


@triton.jit(do_not_specialize=["first_row", "rows", "width"])
def count_cells(table, first_row, rows, searches, edges, counts, width, KIND: tl.constexpr):
    """Count each tensor's finite values between one row of float32 `edges`, into the same row of `counts`.

    A value's cell is guessed as if the edges were even, and then found by bisection upward from the guess. A row of
    `searches` has the row of edges, the last cell, the number of bisections, and the bits of the guess's origin and
    density.
    """
    tensor, number = find_tensor(table, first_row, rows)
    pointer, begin, end, _ = find_piece(table, tensor, number, KIND)
    search = searches + 5 * tensor
    row, last, bisections = tl.load(search), tl.load(search + 1).to(tl.int32), tl.load(search + 2).to(tl.int32)
    origin = tl.load(search + 3).to(tl.int32).to(tl.float32, bitcast=True)
    density = tl.load(search + 4).to(tl.int32).to(tl.float32, bitcast=True)
    edges, cells = edges + row * width, tl.arange(0, MOST_CELLS)
    lowest = tl.load(edges)

    # The table holds the edges, then the counts, then one word for the values that are in no cell.
    bounds = shared.table()
    near = bounds + 4 * MOST_CELLS
    shared.put(bounds + 4 * cells, tl.load(edges + cells, mask=cells < width, other=0.0).to(tl.int32, bitcast=True))
    shared.clear(near + 4 * cells)
    tl.debug_barrier()
    for start in range(0, end, TILE):
        values = load_tile(pointer, start, begin, end, float("-inf"), KIND)
        guess = (values - origin) * density
        cell = tl.minimum(tl.where(guess > 0, guess, 0.0), last.to(tl.float32)).to(tl.int32)
        reach = (1 << bisections) >> 1
        while reach > 0:
            probe = tl.minimum(cell + reach, last)
            cell = tl.where(values >= shared.fetch(bounds + 4 * probe).to(tl.float32, bitcast=True), probe, cell)
            reach = reach >> 1
        shared.increment(near + 4 * tl.where((values >= lowest) & (values < float("inf")), cell, MOST_CELLS))
    tl.debug_barrier()
    counted = shared.fetch(near + 4 * cells)
    # Equal edges at a row's end have empty cells between them, and the row's last cell takes their values.
    targets = counts + row * width + tl.where(cells == last, width - 1, cells)
    tl.atomic_add(targets, counted.to(tl.int64), mask=counted > 0, sem="relaxed")
