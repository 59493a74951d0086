"""Measures how often the 95% intervals of `evaluate` hold the true value, by simulation.

Each sample is drawn from a known population of users with five rows each. The rows of the overall
metrics are independent, as their intervals assume. Within groups, users differ in how well the
models rank their rows. The true values come from scikit-learn and NumPy, on 2 million rows.

    python -m benchmarks.coverage
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from clickmill.evaluation.group_auc import group_metrics
from clickmill.evaluation.row_metrics import overall_metrics
from clickmill.jobs.evaluate.figures import named_estimates
from tests.support.scored_rows import expected_metrics, write_scored

GROUP_ROWS = 5
POPULATION_ROWS = 2_000_000


def draw(generator, row_count, intercept, *, grouped=False):
    """Returns labels, and the scores of two similar models of which the second is a bit worse."""
    logits = intercept + generator.normal(size=row_count)
    labels = generator.random(row_count) < 1 / (1 + np.exp(-logits))
    noise = 0.5 * generator.normal(size=row_count)
    if grouped:
        noise *= generator.exponential(2, row_count // GROUP_ROWS).repeat(GROUP_ROWS)
    second = 0.1 + logits + noise + 0.3 * generator.normal(size=row_count)
    return labels, np.float32(1 / (1 + np.exp(-np.array([logits + noise, second]))))


def true_values(intercept, row_count=POPULATION_ROWS):
    """Returns each metric of both models in the population."""
    generator = np.random.default_rng(0)
    labels, scores = draw(generator, row_count, intercept)
    by_model = [expected_metrics(labels, each) for each in scores]
    truth = {name: np.array([each[name] for each in by_model]) for name in by_model[0]}
    labels, scores = draw(generator, row_count, intercept, grouped=True)
    labels, scores = labels.reshape(-1, GROUP_ROWS), scores.reshape(2, -1, GROUP_ROWS)
    is_pair = labels[:, :, None] & ~labels[:, None, :]
    wins = ((scores[..., None] > scores[:, :, None, :]) & is_pair).sum((2, 3))
    pairs = is_pair.sum((1, 2))
    return truth | {"group_auc": (wins[:, pairs > 0] / pairs[pairs > 0]).mean(1)}


def coverage(folder, truth, row_count, intercept, samples):
    """Returns the share of the samples whose interval holds the truth, by metric and kind."""
    generator = np.random.default_rng(1)
    hits = defaultdict(list)
    groups = np.arange(row_count) // GROUP_ROWS
    for _ in range(samples):
        overall = overall_metrics(write_scored(folder, *draw(generator, row_count, intercept)))
        grouped = draw(generator, row_count, intercept, grouped=True)
        estimates = named_estimates(overall, group_metrics(write_scored(folder, *grouped, groups)))
        for name, (first, second) in truth.items():
            low, high = estimates[name].of_model(0).interval
            hits[name, "value"].append(low <= first <= high)
            low, high = estimates[name].difference(1, 0).interval
            hits[name, "difference"].append(low <= second - first <= high)
    return {key: np.mean(each) for key, each in hits.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000)
    samples = parser.parse_args().samples
    for row_count, intercept in (500, -1.3), (1000, -3.9), (10_000, -3.9):
        with tempfile.TemporaryDirectory() as folder:
            shares = coverage(Path(folder), true_values(intercept), row_count, intercept, samples)
        rate = draw(np.random.default_rng(0), 100_000, intercept)[0].mean()
        print(f"\n{row_count:,} rows, click rate {rate:.0%}, {samples:,} samples")
        for (name, kind), share in shares.items():
            print(f"  {name:<20}{kind:<12}{share:.1%}")


if __name__ == "__main__":
    main()
