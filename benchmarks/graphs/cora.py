"""This benchmark trains on the Cora citation graph, with a fifth held out and five seeds."""

from pathlib import Path
from statistics import mean, stdev

from benchmarks.graphs.commands import clickmill
from benchmarks.measure import Report, emptied

SEEDS = range(5)
TARGETS = {"classify": ("accuracy", 0.86), "link": ("auc", 0.85)}
MAX_LOSS = 0.015


def cora(data: Path, folder: Path, report: Report) -> None:
    """Compares one process with two trainers that have the default cache."""
    base = emptied(data / "cora")
    [edges], [nodes] = (list(folder.glob(f"cora.{kind}*")) for kind in ("cites", "content"))
    built = clickmill(base, "graph build --parts=2 --edges", edges, "--nodes", nodes)
    print(f"\nEdge cut: {built['edge_cut']:,}, and at random {built['random_edge_cut']:,}.")
    report.table("Task", "Strategy", "Mean score", "Standard deviation", "Traffic saved")
    for task, (metric, target) in TARGETS.items():
        train = f"graph train --task={task} --valid-fraction=0.2"
        alone = [clickmill(base, f"{train} --seed={seed}")[metric] for seed in SEEDS]
        score = report.judge(f"{mean(alone):.4f}", met=mean(alone) >= target)
        report.row(task, "one process", score, f"{stdev(alone):.4f}", "")
        for strategy in "hybrid", "ps":
            shared = f"{train} --strategy={strategy} --workers=2"
            runs = [clickmill(base, f"{shared} --seed={seed}") for seed in SEEDS]
            scores = [each[metric] for each in runs]
            # Both runs of the first seed get the same epochs, since early stopping would differ.
            epochs = f"--epochs={round(runs[0]['epochs'])} --patience=1000"
            plain = clickmill(base, f"{shared} --seed=0 --cache=none {epochs}")
            saved = 1 - runs[0]["embedding_bytes"] / plain["embedding_bytes"]
            report.row(
                task,
                strategy,
                report.judge(f"{mean(scores):.4f}", met=mean(scores) >= mean(alone) - MAX_LOSS),
                f"{stdev(scores):.4f}",
                report.judge(f"{saved:.0%}", met=saved >= 0.5),
            )
