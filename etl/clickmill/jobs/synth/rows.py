"""Draws Terabyte-shaped rows, with planted segments and a planted click signal.

Every cell is a uniform draw mapped through its column's quantile table. A segment confines most of
its draws to one band of each column's quantiles. Bands are as wide as their segments are large, so
each column as a whole keeps its published shape.
"""

import zlib
from collections.abc import Iterator
from functools import cache

import numpy as np

from clickmill.arrays import DENSE_ZERO_KEY, Array, Block
from clickmill.criteo import CRITEO
from clickmill.jobs.synth.shape import CATEGORIES, DENSE, NULL_GROUPS, CategoryShape, DenseShape

BLOCK_ROWS = 1 << 15
TABLE_CELLS = 1 << 14
HEAD_RANKS = 10

SEGMENT_SHARES = np.array([0.28, 0.22, 0.18, 0.14, 0.11, 0.07])
IN_BAND_SHARE = 0.9
SEGMENTED_CATEGORIES = ("C9", "C13", "C19")
# These describe one user in the real logs: their values rise and fall together.
USER_CATEGORIES = ("C1", "C10", "C11", "C20", "C21", "C22")

# The log-odds of a click. The bias brings the click rate to the published one.
BIAS = -3.81
SEGMENT_EFFECTS = np.array([0.0, -0.5, 0.4, -0.2, 0.7, 0.1])
DENSE_EFFECTS = {"I2": -0.8, "I9": 1.2, "I12": -0.9}
CATEGORY_EFFECTS = {"C2": 0.5, "C4": 0.4, "C15": 0.4}
INTERACTION, INTERACTION_EFFECT = ("C8", "C26"), 0.6


def draw_rows(seed: int, day: int, start: int, stop: int) -> Iterator[Block]:
    """Rows `start` to `stop` of a day. `start` is a multiple of BLOCK_ROWS."""
    for first in range(start, stop, BLOCK_ROWS):
        block, _ = draw_block(seed, day, first // BLOCK_ROWS, min(BLOCK_ROWS, stop - first))
        yield block


def draw_block(seed: int, day: int, index: int, rows: int) -> tuple[Block, Array]:
    """One block, and the segment of each row."""
    random = np.random.default_rng([seed, day, index])
    segments = np.searchsorted(np.cumsum(SEGMENT_SHARES)[:-1], random.random(rows))
    block = Block.empty(CRITEO, rows, labelled=True)
    keys = dict(zip(CRITEO.features, block.keys, strict=True))
    missing = dict(zip(CRITEO.features, block.missing, strict=True))

    def banded(name: str) -> Array:
        starts, widths = _bands(name)
        draws: Array = starts.take(segments) + random.random(rows) * widths.take(segments)
        strays = np.flatnonzero(random.random(rows, np.float32) >= IN_BAND_SHARE)
        draws[strays] = random.random(len(strays))
        return draws

    block.missing[:] = False
    for names, share in NULL_GROUPS.items():
        absent = banded(f"{names[0]} missing") < share
        for name in names:
            missing[name][:] = absent

    log_odds = BIAS + SEGMENT_EFFECTS[segments]
    user = random.random(rows)
    for name in CRITEO.features:
        if name in DENSE:
            draws = banded(name)
            keys[name][:] = _quantiles(DENSE[name], draws) + DENSE_ZERO_KEY
            if name in DENSE_EFFECTS:
                log_odds += DENSE_EFFECTS[name] * (draws - 0.5) * ~missing[name]
            continue
        if name in USER_CATEGORIES:
            draws = user
        else:
            draws = banded(name) if name in SEGMENTED_CATEGORIES else random.random(rows)
        keys[name][:] = _scramble(_quantiles(CATEGORIES[name], draws), name)

    for name, effect in CATEGORY_EFFECTS.items():
        log_odds += effect * _sign(keys[name])
    log_odds += INTERACTION_EFFECT * _sign(keys[INTERACTION[0]] ^ keys[INTERACTION[1]])
    block.labels[:] = random.random(rows) * (1 + np.exp(-log_odds)) < 1
    return block, segments


@cache
def _bands(name: str) -> tuple[Array, Array]:
    """The start and width of each segment's band: its share of the rows that show this draw."""
    widths = SEGMENT_SHARES
    for names, share in NULL_GROUPS.items():
        if name in names:
            null_starts, null_widths = _bands(f"{names[0]} missing")
            in_band = np.clip((share - null_starts) / null_widths, 0, 1)
            widths = (
                widths * (1 - IN_BAND_SHARE * in_band - (1 - IN_BAND_SHARE) * share) / (1 - share)
            )
    order = np.argsort(_scramble(np.arange(len(widths)), name))
    starts = np.empty(len(order))
    starts[order] = np.cumsum(widths[order]) - widths[order]
    return starts, widths


def _scramble(ranks: Array, salt: str) -> Array:
    """Makes ranks look like hashes. Each step can be undone, so no two ranks collide."""
    keys = ranks.astype(np.uint32) + np.uint32(zlib.crc32(salt.encode()))
    for multiplier in 0x2C1B3C6D, 0x297A2D39:
        keys ^= keys >> 15
        keys *= np.uint32(multiplier)
    return keys ^ (keys >> 15)


def _sign(keys: Array) -> Array:
    return (keys & 1) * 2.0 - 1.0


def _quantiles(shape: DenseShape | CategoryShape, draws: Array) -> Array:
    starts, widths = _table(shape)
    position = draws * TABLE_CELLS
    cell = position.astype(np.int64)
    position -= cell
    position *= widths.take(cell, mode="clip")
    position += starts.take(cell, mode="clip")
    values: Array = np.floor(position, out=position)
    return values.astype(np.int64)


@cache
def _table(shape: DenseShape | CategoryShape) -> tuple[Array, Array]:
    shares = np.linspace(0, 1, TABLE_CELLS + 1)
    if isinstance(shape, DenseShape):
        edges = _dense_edges(shape, shares)
    else:
        edges = _rank_edges(shape, shares)
    return edges[:-1], np.diff(edges)


def _dense_edges(shape: DenseShape, shares: Array) -> Array:
    """Interpolates between the published quantiles, on a log scale."""
    at_most_zero = shape.negative_share + shape.zero_share
    knots = {0.0: float(shape.least)}
    if shape.negative_share:
        knots[shape.negative_share] = 0.0
    if shape.zero_share:
        knots[at_most_zero] = 1.0
    for share, value in (0.5, shape.median), (0.9, shape.p90), (0.99, shape.p99):
        if share > at_most_zero:
            knots[share] = value + 0.5
    # The published maximum is one row in 196 million, so only the last cell reaches for it.
    knots[shares[-2]] = (shape.p99 + 1) ** 0.6 * shape.most**0.4
    knots[1.0] = shape.most
    return np.sinh(np.interp(shares, list(knots), np.arcsinh(list(knots.values()))))


def _rank_edges(shape: CategoryShape, shares: Array) -> Array:
    """Ten ranks with the published shares, then a power law out to the cardinality."""
    head_ranks = min(HEAD_RANKS, shape.cardinality)
    tail = np.unique(np.geomspace(head_ranks, shape.cardinality, 2000).round())
    tail_mass = np.diff(tail) * ((tail[1:] + tail[:-1] + 1) / 2) ** -shape.tail_exponent
    tail_mass *= (1 - shape.top_ten_share) / (tail_mass.sum() or 1)
    floor = min(tail_mass[:1].sum(), (shape.top_ten_share - shape.top_share) / HEAD_RANKS)
    slopes = np.linspace(0, 12, 2400)[:, None]
    heads = floor + (shape.top_share - floor) * np.arange(1, head_ranks + 1) ** -slopes
    head_mass = heads[np.argmin(abs(heads.sum(axis=1) - shape.top_ten_share))]
    cumulative = np.cumsum(np.concatenate([[0], head_mass, tail_mass]))
    edges = np.concatenate([np.arange(head_ranks), tail])
    return np.asarray(np.interp(shares, cumulative / cumulative[-1], edges))
