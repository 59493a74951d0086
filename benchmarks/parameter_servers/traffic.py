"""These benchmarks measure what the cache saves, and what it costs in AUC."""

from pathlib import Path
from statistics import median

from benchmarks.measure import Report
from benchmarks.parameter_servers.runs import prepared, train

STALENESSES = 3, 10, 100, 1000
CACHE_MEGABYTES = 20, 40, 250
LINK_REPEATS = 3
LIMITED_LINK = (
    "unshare",
    "--net",
    "sh",
    "-c",
    "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 200ms"
    ' && exec "$@"',
    "sh",
)
"""This prefix runs a command in a network of its own, whose loopback carries 1 Gbit/s in all."""


def strategies(data: Path, report: Report) -> None:
    """Compares the strategies, each with two trainers."""
    base = prepared(data, 500_000)
    report.table("Strategy", "Cache", "AUC", "Traffic", "Saved", "Hit rate", "Samples/s")
    reference = train(base, "--workers=2")
    rate = f"{reference['samples_per_second']:,.0f}"
    report.row("allreduce", "", f"{reference['auc']:.4f}", "", "", "", rate)
    for strategy in "hybrid", "ps":
        plain = train(base, f"--workers=2 --strategy={strategy} --cache=none")
        cached = train(base, f"--workers=2 --strategy={strategy}")
        for name, result in ("none", plain), ("default", cached):
            saved = 1 - result["embedding_bytes"] / plain["embedding_bytes"]
            report.row(
                strategy,
                name,
                report.judge(f"{result['auc']:.4f}", met=result["auc"] > reference["auc"] - 0.002),
                f"{result['embedding_bytes'] / 1e6:,.0f} MB",
                report.judge(f"{saved:.1%}", met=result is plain or saved >= 0.8),
                f"{result['cache_hit_rate']:.1%}",
                f"{result['samples_per_second']:,.0f}",
            )


def sweep(data: Path, report: Report) -> None:
    """Varies the staleness and the cache's size, and plots the results as sweep.png in `data`.

    Every value gets a row of its own here, since the smallest cache would hold the usual tables.
    """
    base = prepared(data, 500_000, min_count=1)
    report.table("Setting", "AUC", "Traffic", "Hit rate")

    def measure(flags: str) -> tuple[float, float]:
        result = train(base, f"--workers=2 --strategy=ps {flags}")
        megabytes = result["embedding_bytes"] / 1e6
        hit_rate = f"{result['cache_hit_rate']:.1%}"
        report.row(flags, f"{result['auc']:.4f}", f"{megabytes:,.0f} MB", hit_rate)
        return megabytes, result["auc"]

    by_staleness = {each: measure(f"--staleness={each}") for each in (0, *STALENESSES)}
    by_size = {f"{each} MB": measure(f"--cache-size={each}MB") for each in CACHE_MEGABYTES[:-1]}
    by_size = {"none": by_staleness[0], **by_size, f"{CACHE_MEGABYTES[-1]} MB": by_staleness[100]}
    plot({"--staleness": by_staleness, "--cache-size": by_size}, data / "sweep.png")


def plot(series: dict, path: Path) -> None:
    """Draws the traffic above the AUC, with a column for each option."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots(2, len(series), sharey="row", sharex="col")
    for (traffic, auc), (option, points) in zip(axes.T, series.items(), strict=True):
        names = list(map(str, points))
        megabytes, aucs = zip(*points.values(), strict=True)
        traffic.bar_label(traffic.bar(names, megabytes), fmt="%.0f")
        traffic.margins(y=0.15)
        auc.plot(names, aucs, "o-")
        auc.set_xlabel(option)
    axes[0, 0].set_ylabel("Embedding traffic (MB)")
    axes[1, 0].set_ylabel("Validation AUC")
    figure.savefig(path, dpi=90)


def link(data: Path, report: Report) -> None:
    """Times the cache on a link of 1 Gbit/s. It needs root, for the network namespace."""
    base = prepared(data, 500_000)
    report.table("Model", "Samples/s without a cache", "With the default cache", "Speed-up")
    for model in "--model=deepfm", "--model=fm --embedding-dim=128":
        flags = f"--workers=2 --strategy=ps --valid-rows=10000 {model}"
        rates: dict[str, list] = {"none": [], "lfuopt": []}
        for cache in [*rates] * LINK_REPEATS:
            result = train(base, f"{flags} --cache={cache}", LIMITED_LINK)
            rates[cache].append(result["samples_per_second"])
        plain, cached = map(median, rates.values())
        cells = (
            f"{median(each):,.0f} ({min(each):,.0f}-{max(each):,.0f})" for each in rates.values()
        )
        report.row(model, *cells, report.judge_speedup(cached / plain, 3))
