"""Groups the versions that differ only in their seed, and averages their metrics."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from clickmill.jobs.evaluate.figures import Estimates, difference_fields
from clickmill.jobs.evaluate.result import Difference, Experiment
from clickmill.models.stored import Model, read_metrics
from clickmill.units import format_columns, format_names


@dataclass
class _Group:
    key: tuple[object, ...]
    title: str
    indices: list[int] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)


def summarize_experiments(models: Mapping[str, Model], estimates: Estimates) -> list[Experiment]:
    """Returns the experiments in the order of their first versions."""
    names = list(models)
    groups = _group_versions(models)
    title_counts = Counter(group.title for group in groups)
    experiments: list[Experiment] = []
    for group in groups:
        versions = tuple(names[index] for index in group.indices)
        name = group.title
        if title_counts[name] > 1:
            name += f" ({format_names(versions)})"
        difference = None
        if experiments:
            fields = difference_fields(estimates, group.indices, groups[0].indices)
            difference = Difference(model=name, baseline=experiments[0].name, **fields)
        figures = {key: each.mean_and_deviation(group.indices) for key, each in estimates.items()}
        experiments.append(
            Experiment(
                name=name,
                models=versions,
                seeds=tuple(group.seeds),
                mean={key: mean for key, (mean, _) in figures.items()},
                std={key: deviation for key, (_, deviation) in figures.items()},
                difference=difference,
            )
        )
    return experiments


def _group_versions(models: Mapping[str, Model]) -> list[_Group]:
    """A repeated seed starts another group, since counting it twice would shrink the deviation."""
    groups: list[_Group] = []
    for index, model in enumerate(models.values()):
        key = model.folder.parent, read_metrics(model.folder).experiment or model.identity
        seed = model.metadata.settings.seed
        group = next((each for each in groups if each.key == key and seed not in each.seeds), None)
        if group is None:
            title = model.folder.parent.name
            if model.metadata.excluded:
                title += f" without {format_columns(model.metadata.excluded)}"
            group = _Group(key, title)
            groups.append(group)
        group.indices.append(index)
        group.seeds.append(seed)
    return groups
