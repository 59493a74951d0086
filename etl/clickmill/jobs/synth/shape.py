"""Holds summary statistics of the Terabyte logs. docs/synthetic.md gives their sources."""

from typing import NamedTuple


class DenseShape(NamedTuple):
    """The distribution of a dense column's values, over the rows in which it is not missing."""

    minimum: int
    zero_fraction: float
    median: int
    p90: int
    p99: int
    maximum: int
    negative_fraction: float = 0.0


class CategoryShape(NamedTuple):
    """The distribution of a categorical column's values."""

    cardinality: int
    """The number of distinct values in all days."""
    top_fraction: float
    """The fraction of the rows that have the most frequent value."""
    top_ten_fraction: float
    """The fraction of the rows that have one of the ten most frequent values."""
    tail_exponent: float
    """The exponent of the power law that the less frequent values follow.

    It is chosen to give as many distinct values as a sample of 2,009 real rows has.
    """


DENSE = {
    "I1": DenseShape(1, 0.0, 7, 60, 293, 65_535),
    "I2": DenseShape(1, 0.0, 211, 1059, 3603, 8000),
    "I3": DenseShape(0, 0.067, 4, 18, 41, 2330),
    "I4": DenseShape(0, 0.038, 35, 319, 1983, 746_810),
    "I5": DenseShape(1, 0.0, 5, 40, 295, 8000),
    "I6": DenseShape(0, 0.804, 0, 2, 18, 57_199),
    "I7": DenseShape(0, 0.957, 0, 0, 2, 5277),
    "I8": DenseShape(-1, 0.151, 8, 241, 2169, 225_635, negative_fraction=0.056),
    "I9": DenseShape(0, 0.245, 4, 27, 47, 3565),
    "I10": DenseShape(0, 0.822, 0, 1, 2, 14),
    "I11": DenseShape(1, 0.0, 2, 8, 29, 310),
    "I12": DenseShape(0, 0.014, 3640, 37_564, 374_958, 25_304_793),
    "I13": DenseShape(0, 0.028, 5, 22, 63, 21_836),
}

CATEGORIES = {
    "C1": CategoryShape(227_605_431, 0.327, 0.578, 1.10),
    "C2": CategoryShape(39_060, 0.113, 0.326, 1.23),
    "C3": CategoryShape(17_295, 0.032, 0.149, 1.05),
    "C4": CategoryShape(7_424, 0.283, 0.663, 1.43),
    "C5": CategoryShape(20_265, 0.212, 0.536, 1.30),
    "C6": CategoryShape(3, 0.871, 1.000, 1.00),
    "C7": CategoryShape(7_122, 0.037, 0.173, 1.13),
    "C8": CategoryShape(1_543, 0.117, 0.547, 1.55),
    "C9": CategoryShape(63, 0.506, 0.992, 3.00),
    "C10": CategoryShape(130_229_466, 0.327, 0.580, 1.12),
    "C11": CategoryShape(3_067_955, 0.327, 0.678, 1.18),
    "C12": CategoryShape(405_282, 0.236, 0.278, 1.07),
    "C13": CategoryShape(10, 0.347, 1.000, 1.00),
    "C14": CategoryShape(2_208, 0.772, 0.869, 1.16),
    "C15": CategoryShape(11_938, 0.113, 0.391, 1.36),
    "C16": CategoryShape(154, 0.777, 0.988, 2.57),
    "C17": CategoryShape(3, 0.755, 1.000, 1.00),
    "C18": CategoryShape(976, 0.497, 0.912, 1.97),
    "C19": CategoryShape(14, 0.481, 0.996, 3.00),
    "C20": CategoryShape(292_775_613, 0.327, 0.578, 1.09),
    "C21": CategoryShape(40_790_947, 0.327, 0.617, 1.13),
    "C22": CategoryShape(187_188_509, 0.327, 0.578, 1.11),
    "C23": CategoryShape(590_151, 0.550, 0.669, 1.08),
    "C24": CategoryShape(12_973, 0.028, 0.147, 1.15),
    "C25": CategoryShape(108, 0.489, 0.993, 3.00),
    "C26": CategoryShape(36, 0.316, 0.975, 3.00),
}

NULL_GROUPS = {
    ("I1",): 0.184,
    ("I2",): 0.101,
    ("I3", "I13"): 0.241,
    ("I4",): 0.355,
    ("I5", "I11"): 0.423,
    ("I6", "I10"): 0.087,
    ("I7",): 0.029,
    ("I12",): 0.017,
    ("C1", "C10", "C11", "C20", "C21", "C22"): 0.038,
    ("C14", "C16", "C17", "C23"): 0.341,
}
"""The fraction of rows in which each group of columns is missing.

The columns of a group are missing in exactly the same rows.
"""
