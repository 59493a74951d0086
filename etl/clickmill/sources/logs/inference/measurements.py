"""Tells whether a column of whole numbers holds measurements or codes.

Neighbouring measurements are about equally common, and large ones tend to be rare. Codes have
neither property, since they are only names. The column's own name is the stronger evidence.
"""

import numpy as np

from clickmill.arrays import Array
from clickmill.sources.logs.inference.guess import name_words, word_set

CODE_WORDS = word_set("""
    id ids key code type kind class category cate cat group segment level status flag zip zipcode
    postcode postal pos position slot user item ad adgroup campaign customer advertiser publisher
    brand shop store seller merchant product sku article movie app site channel device os browser
    city country region province state gender sex occupation model version ip biz
""")
MEASUREMENT_WORDS = word_set("""
    age price cost amount count cnt num n qty quantity total sum size length width height weight
    duration seconds secs minutes hours days months years year score rate ratio percentage pct gain
    loss income salary revenue balance distance views clicks visits impressions ms time
""")
MAX_FEW_VALUES = 20
"""A column with so few values loses nothing as a category, whatever it holds."""
MIN_NEIGHBOUR_CORRELATION = 0.5
MIN_DISTINCT_SHARE = 0.3
MIN_UNEVENNESS = 0.25
"""Spread-out values are uneven if their distribution is this far from the uniform one."""
MIN_ROUND_SHARE = 0.6


def judge_whole_numbers(name: str, values: Array, rows: Array) -> tuple[bool, str]:
    """Returns whether these are measurements, and a clause with the reason.

    `values` are the distinct numbers in ascending order, and `rows` says how often each occurs.
    """
    words = name_words(name)
    is_counted = bool(words) and words[0] in ("n", "num", "count", "total")
    if is_counted:
        return True, "its name is that of a count"
    for word in reversed(words):  # The last word says what a name such as user_age is.
        if word in MEASUREMENT_WORDS:
            return True, "its name is that of a measurement"
        if word in CODE_WORDS or (word.endswith("id") and word not in ("bid", "paid", "valid")):
            return False, "its name is that of a code"
    if len(values) <= MAX_FEW_VALUES:
        return False, "there are few enough to treat each as a code"

    if len(values) == values[-1] - values[0] + 1 and np.mean(rows == 1) > MIN_DISTINCT_SHARE:
        return False, "even the rare ones leave no gap, as when values have been numbered"

    row_count = rows.sum()
    cumulative_shares = np.cumsum(rows) / row_count
    unevenness = np.abs(cumulative_shares - (values - values[0]) / (values[-1] - values[0])).max()
    logs = np.log(rows)
    is_smooth = logs[:-1].std() > 0 and logs[1:].std() > 0
    if is_smooth and np.corrcoef(logs[:-1], logs[1:])[0, 1] > MIN_NEIGHBOUR_CORRELATION:
        is_dense = len(values) > MIN_DISTINCT_SHARE * (values[-1] - values[0])
        if is_dense or values[rows.argmax()] <= 1:
            return True, "neighbouring values are about equally common, as in a measurement"
    if values[rows.argmax()] == 0 and rows.max() > row_count / 2:
        return True, "most are 0, as in an amount"
    if rows[values % 5 == 0].sum() > MIN_ROUND_SHARE * row_count and _has_many_round(values, rows):
        return True, "most are round numbers, as in a measurement"
    if len(values) > MIN_DISTINCT_SHARE * row_count and unevenness > MIN_UNEVENNESS:
        return True, "they seldom repeat and have a long tail, as in a measurement"
    return False, "nothing suggests that their order matters, so they are taken for codes"


def _has_many_round(values: Array, rows: Array) -> bool:
    """Returns whether the most common values are round, and not just a single one."""
    most_common = values[np.argsort(-rows)[:5]]
    return bool((most_common % 5 == 0).all())
