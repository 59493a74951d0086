"""Draws rows with the shape of the Terabyte logs, with planted segments and a click signal.

Every cell is a uniform draw from [0, 1), mapped through its column's quantile table. Each row
belongs to a segment, which confines most of its draws to one band of each column's quantiles. A
band is as wide as its segment is large, so each column as a whole keeps its published shape.

A seed must always give the same rows. So neither the order of the calls to the random generator nor
that of the floating-point operations may change.
"""

import zlib
from collections.abc import Iterator
from functools import cache

import numpy as np

from clickmill.arrays import DENSE_ZERO_KEY, Array, Block
from clickmill.criteo import CRITEO
from clickmill.jobs.synth.shape import CATEGORIES, DENSE, NULL_GROUPS, CategoryShape, DenseShape

BLOCK_ROWS = 1 << 15
"""Each block of this many rows has its own random stream, so it can be drawn on its own."""
QUANTILE_BINS = 1 << 14
"""A quantile table has this many equally likely bins, and is linear within each."""
HEAD_RANKS = 10
"""This many of a categorical column's most frequent values follow the published fractions."""
TAIL_KNOTS = 2000
"""The power law of the other values is computed at this many ranks, spaced geometrically."""
HEAD_EXPONENTS = np.linspace(0, 12, 2400)
"""The exponents from which the best power law for the most frequent values is chosen."""
SCRAMBLE_MULTIPLIERS = 0x2C1B3C6D, 0x297A2D39
"""These are odd, so multiplying by them modulo 2**32 can be undone."""
SCRAMBLE_SHIFT = 15

SEGMENT_FRACTIONS = np.array([0.28, 0.22, 0.18, 0.14, 0.11, 0.07])
"""The fraction of the rows in each segment."""
IN_BAND_FRACTION = 0.9
"""The fraction of a segment's draws that are confined to its band. The others are uniform."""
SEGMENTED_CATEGORIES = ("C9", "C13", "C19")
"""The categorical columns that have bands. All dense columns have them."""
USER_CATEGORIES = ("C1", "C10", "C11", "C20", "C21", "C22")
"""These columns describe the user in the real logs, so they share one draw in each row."""

# These are the terms of a click's log-odds. The bias gives the published click rate of 3.3%.
BIAS = -3.81
SEGMENT_EFFECTS = np.array([0.0, -0.5, 0.4, -0.2, 0.7, 0.1])
DENSE_EFFECTS = {"I2": -0.8, "I9": 1.2, "I12": -0.9}
CATEGORY_EFFECTS = {"C2": 0.5, "C4": 0.4, "C15": 0.4}
INTERACTION_COLUMNS = "C8", "C26"
INTERACTION_EFFECT = 0.6


def draw_rows(seed: int, day: int, start: int, stop: int) -> Iterator[Block]:
    """Yields a day's rows from `start`, which must be a multiple of BLOCK_ROWS, up to `stop`."""
    for first in range(start, stop, BLOCK_ROWS):
        block, _ = draw_block(seed, day, first // BLOCK_ROWS, min(BLOCK_ROWS, stop - first))
        yield block


def draw_block(seed: int, day: int, index: int, rows: int) -> tuple[Block, Array]:
    """Returns the day's block with this index, and the segment of each of its rows."""
    random = np.random.default_rng([seed, day, index])
    segments = np.searchsorted(np.cumsum(SEGMENT_FRACTIONS)[:-1], random.random(rows))
    block = Block.empty(CRITEO, rows, labelled=True)
    keys = dict(zip(CRITEO.features, block.keys, strict=True))
    missing = dict(zip(CRITEO.features, block.missing, strict=True))

    block.missing[:] = False
    for names, null_fraction in NULL_GROUPS.items():
        is_missing = _draw_in_bands(random, segments, _null_draw_name(names)) < null_fraction
        for name in names:
            missing[name][:] = is_missing

    log_odds = BIAS + SEGMENT_EFFECTS[segments]
    user_draws = random.random(rows)
    for name in CRITEO.dense:
        draws = _draw_in_bands(random, segments, name)
        keys[name][:] = _values_at(DENSE[name], draws) + DENSE_ZERO_KEY
        if name in DENSE_EFFECTS:
            log_odds += np.where(missing[name], 0.0, DENSE_EFFECTS[name] * (draws - 0.5))

    for name in CRITEO.categorical:
        if name in USER_CATEGORIES:
            draws = user_draws
        elif name in SEGMENTED_CATEGORIES:
            draws = _draw_in_bands(random, segments, name)
        else:
            draws = random.random(rows)
        keys[name][:] = _scramble(_values_at(CATEGORIES[name], draws), name)

    for name, effect in CATEGORY_EFFECTS.items():
        log_odds += effect * _parity_sign(keys[name])
    first, second = INTERACTION_COLUMNS
    log_odds += INTERACTION_EFFECT * _parity_sign(keys[first] ^ keys[second])
    # This tests draw < sigmoid(log_odds), without the division.
    block.labels[:] = random.random(rows) * (1 + np.exp(-log_odds)) < 1
    return block, segments


def _draw_in_bands(random: np.random.Generator, segments: Array, name: str) -> Array:
    """Returns a draw from [0, 1) for each row. Most are inside the band of the row's segment."""
    rows = len(segments)
    starts, widths = _bands(name)
    draws: Array = starts.take(segments) + random.random(rows) * widths.take(segments)
    unconfined = np.flatnonzero(random.random(rows, np.float32) >= IN_BAND_FRACTION)
    draws[unconfined] = random.random(len(unconfined))
    return draws


def _null_draw_name(null_group: tuple[str, ...]) -> str:
    """Returns the name of the draw that decides in which rows a group of columns is missing."""
    return f"{null_group[0]} missing"


@cache
def _bands(name: str) -> tuple[Array, Array]:
    """Returns the start and the width of each segment's band, for a column or a null draw.

    The width is the segment's fraction of the rows in which the column is not missing. The order of
    the bands depends on `name`.
    """
    widths = SEGMENT_FRACTIONS
    for names, null_fraction in NULL_GROUPS.items():
        if name in names:
            null_starts, null_widths = _bands(_null_draw_name(names))
            missing_in_band = np.clip((null_fraction - null_starts) / null_widths, 0, 1)
            present_fractions = (
                1 - IN_BAND_FRACTION * missing_in_band - (1 - IN_BAND_FRACTION) * null_fraction
            )
            widths = widths * present_fractions / (1 - null_fraction)
    order = np.argsort(_scramble(np.arange(len(widths)), name))
    starts = np.empty(len(order))
    starts[order] = np.cumsum(widths[order]) - widths[order]
    return starts, widths


def _scramble(ranks: Array, salt: str) -> Array:
    """Makes ranks look like hashes. Each step can be undone, so no two ranks collide."""
    keys = ranks.astype(np.uint32) + np.uint32(zlib.crc32(salt.encode()))
    for multiplier in SCRAMBLE_MULTIPLIERS:
        keys ^= keys >> SCRAMBLE_SHIFT
        keys *= np.uint32(multiplier)
    return keys ^ (keys >> SCRAMBLE_SHIFT)


def _parity_sign(keys: Array) -> Array:
    """Returns 1 for each odd key, and -1 for each even one."""
    return (keys & 1) * 2.0 - 1.0


def _values_at(shape: DenseShape | CategoryShape, draws: Array) -> Array:
    """Maps draws from [0, 1) to a dense column's values, or to a categorical column's ranks."""
    bin_starts, bin_widths = _quantile_table(shape)
    # One array is updated in place: first to the position within the bin, and then to the value.
    values: Array = draws * QUANTILE_BINS
    bins = values.astype(np.int64)
    values -= bins
    values *= bin_widths.take(bins, mode="clip")
    values += bin_starts.take(bins, mode="clip")
    np.floor(values, out=values)
    return values.astype(np.int64)


@cache
def _quantile_table(shape: DenseShape | CategoryShape) -> tuple[Array, Array]:
    """Returns the lowest value and the width of each bin."""
    probabilities = np.linspace(0, 1, QUANTILE_BINS + 1)
    if isinstance(shape, DenseShape):
        edges = _dense_quantiles(shape, probabilities)
    else:
        edges = _rank_quantiles(shape, probabilities)
    return edges[:-1], np.diff(edges)


def _dense_quantiles(shape: DenseShape, probabilities: Array) -> Array:
    """Interpolates between the published quantiles, on a log-like scale that allows negatives."""
    at_most_zero = shape.negative_fraction + shape.zero_fraction
    knots = {0.0: float(shape.minimum)}
    if shape.negative_fraction:
        knots[shape.negative_fraction] = 0.0
    if shape.zero_fraction:
        knots[at_most_zero] = 1.0
    for probability, value in (0.5, shape.median), (0.9, shape.p90), (0.99, shape.p99):
        if probability > at_most_zero:
            knots[probability] = value + 0.5  # Values are rounded down later.
    # The published maximum is one row in 196 million, so only the last bin reaches it. That bin
    # starts at a weighted geometric mean of the 99th percentile and the maximum.
    knots[probabilities[-2]] = (shape.p99 + 1) ** 0.6 * shape.maximum**0.4
    knots[1.0] = shape.maximum
    return np.sinh(np.interp(probabilities, list(knots), np.arcsinh(list(knots.values()))))


def _rank_quantiles(shape: CategoryShape, probabilities: Array) -> Array:
    """Returns the quantiles of a value's rank by frequency, in which 0 is the most frequent.

    The head has the published fractions, and the tail follows a power law up to the cardinality.
    """
    head_ranks = min(HEAD_RANKS, shape.cardinality)
    tail_edges = np.unique(np.geomspace(head_ranks, shape.cardinality, TAIL_KNOTS).round())
    tail_middles = (tail_edges[1:] + tail_edges[:-1] + 1) / 2
    tail_mass = np.diff(tail_edges) * tail_middles**-shape.tail_exponent
    first_tail_mass = 0.0
    if len(tail_mass):  # A column with few values has no tail.
        tail_mass *= (1 - shape.top_ten_fraction) / tail_mass.sum()
        first_tail_mass = tail_mass[0]

    # The head decays from the top value's fraction towards that of the tail's first value, with
    # the exponent whose total comes closest to the published fraction of the top ten.
    floor = min(first_tail_mass, (shape.top_ten_fraction - shape.top_fraction) / HEAD_RANKS)
    decays = np.arange(1, head_ranks + 1) ** -HEAD_EXPONENTS[:, None]
    candidates = floor + (shape.top_fraction - floor) * decays
    head_mass = candidates[np.argmin(abs(candidates.sum(axis=1) - shape.top_ten_fraction))]

    cumulative = np.cumsum(np.concatenate([[0], head_mass, tail_mass]))
    edges = np.concatenate([np.arange(head_ranks), tail_edges])
    return np.asarray(np.interp(probabilities, cumulative / cumulative[-1], edges))
