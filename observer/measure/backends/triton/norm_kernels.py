"""The Triton kernels that make sums: of squares, of Adam's ratios, of the powers of activations, and folds."""

# Triton reads annotations as it compiles, and its values have no static types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl

from observer.measure import batch
from observer.measure.backends import signs
from observer.measure.backends.triton.pieces import (
    THREADS,
    TILE,
    decode,
    find_piece,
    find_tensor,
    load_tile,
    pointer_to,
)

RUN = tl.constexpr(batch.RUN)
STORE_VALUES, STORE_NOTHING = tl.constexpr(batch.STORE_VALUES), tl.constexpr(batch.STORE_NOTHING)
BLOCK = tl.constexpr(1024)  # values at a time, where their alignment is unknown
ROWS, COLUMNS, HEIGHT = tl.constexpr(8), tl.constexpr(128), tl.constexpr(256)  # of a tile of channels, and of a block
FOLD_ROWS = tl.constexpr(32)
FOLD_COLUMNS = tl.constexpr(64)
COLUMN_PERIOD = tl.constexpr(signs.COLUMN_PERIOD)
ROW_PERIOD = tl.constexpr(signs.ROW_PERIOD)
ROW_SIGNS = tl.constexpr(signs.ROW_SIGNS)


@triton.jit
def _squares(pointer, begin, end, KIND: tl.constexpr):
    """No float32 squares out of float64's range."""
    squares = tl.zeros([THREADS], tl.float64)
    for start in range(0, end, TILE):
        wide = load_tile(pointer, start, begin, end, 0.0, KIND).to(tl.float64)
        squares += tl.sum(wide * wide, 1)
    return tl.sum(squares)


@triton.jit(do_not_specialize=["first_row", "rows", "first_sum"])
def sum_squares(table, first_row, rows, sums, first_sum, KIND: tl.constexpr):
    """Each piece's sum of squares."""
    tensor, number = find_tensor(table, first_row, rows)
    pointer, begin, end, _ = find_piece(table, tensor, number, KIND)
    tl.store(sums + first_sum + tl.program_id(0), _squares(pointer, begin, end, KIND))


@triton.jit(do_not_specialize=["first_row", "rows", "first_sum", "whole", "subtract", "store"])
def follow(table, first_row, rows, sums, first_sum, picks, whole, subtract, store, KIND: tl.constexpr):
    """Two sums of squares: of the piece, if `whole` is 1, and of this program's share of the picked values.

    `subtract` and `store` are those of `backends.Follow`. The values are spread evenly, so a program's share lies in
    the piece that it has just read. `picks` has the columns of `Picks`, and the length of a share.
    """
    tensor, number = find_tensor(table, first_row, rows)
    pointer, begin, end, _ = find_piece(table, tensor, number, KIND)
    result = sums + 2 * (first_sum + tl.program_id(0))
    tl.store(result, _squares(pointer, begin, end * whole, KIND))

    pick = picks + 5 * tensor
    count, stride, listed, copy = tl.load(pick), tl.load(pick + 1), tl.load(pick + 2), tl.load(pick + 3)
    share = tl.load(pick + 4)
    first, stride = number * share, tl.where(stride == 0, RUN, stride)
    length = tl.maximum(tl.minimum(count - first, share), 0).to(tl.int32)
    source, squares = pointer_to(tl.load(table + 4 * tensor), KIND), tl.zeros([BLOCK], tl.float64)
    for start in range(0, length, BLOCK):
        inside = start + tl.arange(0, BLOCK) < length
        places = first + start + tl.arange(0, BLOCK)
        positions = tl.load(listed.to(tl.pointer_type(tl.int64)) + places, mask=inside & (listed != 0), other=0)
        positions = tl.where(listed != 0, positions, places // RUN * stride + places % RUN)
        targets = copy.to(tl.pointer_type(tl.float32)) + places
        values = tl.where(inside, decode(tl.load(source + positions, mask=inside), KIND), 0.0)
        measured = values - tl.load(targets, mask=inside & (subtract != 0), other=0.0)
        stored = tl.where(store == STORE_VALUES, values, measured)
        tl.store(targets, stored, mask=inside & (copy != 0) & (store != STORE_NOTHING))
        squares += measured.to(tl.float64) * measured.to(tl.float64)
    tl.store(result + 1, tl.sum(squares))


@triton.jit(do_not_specialize=["first_row", "width"])
def fold(table, first_row, order, sign_table, folds, width, KIND: tl.constexpr):
    """Each program makes some columns of one tensor's fold, as `signs.py` defines it. `order` gives the fold's row."""
    tensor = first_row + tl.program_id(1)
    pointer = pointer_to(tl.load(table + 4 * tensor), KIND)
    size = tl.load(table + 4 * tensor + 1)
    columns = tl.program_id(0) * FOLD_COLUMNS + tl.arange(0, FOLD_COLUMNS)
    sums = tl.zeros([FOLD_ROWS, FOLD_COLUMNS], tl.float64)
    for start in range(0, tl.cdiv(size, width).to(tl.int32), FOLD_ROWS):
        rows = start + tl.arange(0, FOLD_ROWS)[:, None]
        places = rows.to(tl.int64) * width + columns[None, :]
        inside = (places < size) & (columns < width)[None, :]
        values = tl.where(inside, decode(tl.load(pointer + places, mask=inside), KIND), 0.0)
        of_columns = tl.load(sign_table + rows % COLUMN_PERIOD + columns[None, :])
        of_rows = tl.load(sign_table + ROW_SIGNS + rows % ROW_PERIOD)
        sums += tl.where(of_columns == of_rows, values, -values).to(tl.float64)
    tl.store(folds + tl.load(order + tensor) * width + columns, tl.sum(sums, 0), mask=columns < width)


@triton.jit
def _power(base, exponent):
    result = tl.full([], 1.0, tl.float64)
    while exponent > 0:
        result = tl.where((exponent & 1) == 1, result * base, result)
        base, exponent = base * base, exponent >> 1
    return result


@triton.jit(do_not_specialize=["first_row", "rows", "first_sum"])
def sum_ratios(table, first_row, rows, sums, first_sum, moments, KIND: tl.constexpr):
    """Each piece's sums of g^2 and of g^2 / max(v, eps^2), where v is bias-corrected.

    A row of `moments` has the address of v; Adam's step, plus the float32 at an address unless that is 0; and the bits
    of beta and of eps^2.
    """
    tensor, number = find_tensor(table, first_row, rows)
    gradient, begin, end, passed = find_piece(table, tensor, number, KIND)
    moment = moments + 5 * tensor
    second, counter = pointer_to(tl.load(moment), KIND) + passed, tl.load(moment + 2)
    step = tl.load(moment + 1) + tl.load(counter.to(tl.pointer_type(tl.float32)), mask=counter != 0, other=0.0).to(
        tl.int64
    )
    correction = 1 - _power(tl.load(moment + 3).to(tl.float64, bitcast=True), step)
    floor = tl.load(moment + 4).to(tl.float64, bitcast=True) * correction
    # Consumer cards are slow in float64, above all at dividing, so g / v is taken in float32. The floor may be too
    # small for that format, and is applied by its reciprocal.
    narrow_floor = floor.to(tl.float32)
    over_floor = 1 / floor
    squares = tl.zeros([BLOCK], tl.float64)
    ratios = tl.zeros([BLOCK], tl.float64)
    for start in range(0, end, BLOCK):
        places = start + tl.arange(0, BLOCK)
        inside = (places >= begin) & (places < end)
        g = tl.where(inside, decode(tl.load(gradient + places, mask=inside), KIND), 0.0)
        v = tl.where(inside, decode(tl.load(second + places, mask=inside), KIND), 1.0)
        wide = g.to(tl.float64)
        squares += wide * wide
        ratios += wide * tl.where(v <= narrow_floor, wide * over_floor, (g / v).to(tl.float64))
    result = sums + 2 * (first_sum + tl.program_id(0))
    tl.store(result, tl.sum(squares))
    tl.store(result + 1, tl.sum(ratios) * correction)


@triton.jit
def _larger(one, other):
    return tl.maximum(one, other)


@triton.jit
def _raise_peaks(peaks, largest, first, width, length):
    """One atomic for each unit among the columns from `first` on. Atomics on one address would wait for each other."""
    lanes = tl.arange(0, COLUMNS)
    in_unit = (first + lanes) % length
    if length > 1:
        # A running maximum, which starts again with each unit since the unit's number is the upper half of the key.
        keys = ((first + lanes) // length - first // length).to(tl.int64) << 32 | largest.to(tl.int64)
        largest = (tl.associative_scan(keys, 0, _larger) & 0x7FFFFFFF).to(tl.int32)
    is_last = (first + lanes < width) & ((in_unit == length - 1) | (lanes == COLUMNS - 1))
    tl.atomic_max(peaks + (first + lanes) // length, largest, mask=is_last, sem="relaxed")


@triton.jit(do_not_specialize=["address", "height", "units", "length"])
def sum_powers(address: tl.int64, height: tl.int64, units: tl.int64, length: tl.int64, sums, peaks, KIND: tl.constexpr):
    """A row of `sums` for each program: the tensor's first value, and the first four powers of deviations from it.

    The tensor has `height` rows of `units` times `length` values. `peaks` is raised to the bits of each unit's largest
    magnitude, which rise with it, and are highest for a NaN.
    """
    pointer, width = pointer_to(address.to(tl.int64), KIND), units * length
    origin, across = decode(tl.load(pointer), KIND).to(tl.float64), tl.cdiv(width, COLUMNS)
    first, second = tl.zeros([ROWS, COLUMNS], tl.float64), tl.zeros([ROWS, COLUMNS], tl.float64)
    third, fourth = tl.zeros([ROWS, COLUMNS], tl.float64), tl.zeros([ROWS, COLUMNS], tl.float64)
    for block in range(tl.program_id(0), (across * tl.cdiv(height, HEIGHT)).to(tl.int32), tl.num_programs(0)):
        columns, top = block % across * COLUMNS + tl.arange(0, COLUMNS), block // across * HEIGHT
        largest = tl.zeros([ROWS, COLUMNS], tl.int32)
        for start in range(0, tl.minimum(height - top, HEIGHT).to(tl.int32), ROWS):
            rows = top + start + tl.arange(0, ROWS)[:, None]
            inside = (rows < height) & (columns < width)[None, :]
            values = decode(tl.load(pointer + rows * width + columns[None, :], mask=inside), KIND)
            largest = tl.maximum(largest, tl.where(inside, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0))
            offsets = tl.where(inside, values.to(tl.float64) - origin, 0.0)
            squares = offsets * offsets
            first, second = first + offsets, second + squares
            third, fourth = third + squares * offsets, fourth + squares * squares
        _raise_peaks(peaks, tl.max(largest, 0), block % across * COLUMNS, width, length)
    result = sums + 5 * tl.program_id(0)
    tl.store(result, origin)
    tl.store(result + 1, tl.sum(first))
    tl.store(result + 2, tl.sum(second))
    tl.store(result + 3, tl.sum(third))
    tl.store(result + 4, tl.sum(fourth))
