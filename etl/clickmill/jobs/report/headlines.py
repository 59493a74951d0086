"""Writes the sentences that open the report, with the most important first.

Faults that spoil the other figures come first, then changes in the last day, then results, and
last the properties of single columns. A sentence claims a difference between click rates only if
chance is very unlikely to have made it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from clickmill.jobs.stats.document import Finding
from clickmill.jobs.stats.findings import join_names
from clickmill.jobs.stats.measures import mutual_information
from clickmill.units import format_count

MIN_ROWS = 30
"""No sentence rests on the click rate of fewer rows than this."""
MIN_SHARE = 0.01
"""Neither does it rest on a smaller share of the rows, which would be a curiosity."""
MAX_FALSE_CLAIMS = 0.001
"""With random labels, a sentence claims a difference in at most this share of reports."""
MOSTLY = 0.5
"""A column is mostly missing above this share of the rows."""

_LABEL_KINDS = "no_clicks", "only_clicks"

Document = dict[str, Any]


@dataclass(frozen=True)
class Headline:
    """A finding as plain sentences, with the view of the page that has its evidence."""

    text: str
    section: str | None = None
    view: dict[str, str] = field(default_factory=dict)
    """The parameters of that view's URL, such as the column to select."""
    is_warning: bool = False


@dataclass(frozen=True)
class _Group:
    """Some labelled rows, and the words that name them in a sentence."""

    words: str
    rows: int
    clicks: int

    @property
    def rate(self) -> float:
        return self.clicks / self.rows


def list_headlines(content: Document, findings: Sequence[Finding]) -> list[Headline]:
    """Returns the headlines for the page's content, in order of importance."""
    stats = content["stats"]
    days = content["days"]
    clusterings = _about_the_clusterings(content["clusterings"])
    return [
        *(Headline(each.text, is_warning=True) for each in findings if each.kind in _LABEL_KINDS),
        *_about_the_rows(stats),
        *(Headline(text, is_warning=True) for text in content["cautions"]),
        *_about_changed_days(days[-1]["name"], findings),
        *_about_the_models(content["models"]),
        *clusterings[:1],
        *_about_the_strongest_column(content["columns"]),
        *_about_useless_columns(findings),
        *_about_steady_days(len(days), findings),
        *_about_missing_cells(content["columns"], stats["rows"]),
        *clusterings[1:],
    ]


def _about_the_rows(stats: Document) -> Iterator[Headline]:
    if stats["synthetic"]:
        text = "The rows are synthetic, so nothing here says anything about real data."
        yield Headline(text, is_warning=True)
    if stats.get("normalized"):
        text = "Another tool has normalized these rows, so the values here are not the raw ones."
        yield Headline(text, is_warning=True)
    if stats["partial_days"]:
        text = f"These days were only partly downloaded: {join_names(stats['partial_days'])}."
        yield Headline(text, "days", is_warning=True)
    if stats["rejected_rows"]:
        rejected = format_count(stats["rejected_rows"], "malformed row")
        yield Headline(f"The figures leave out {rejected}.", is_warning=True)


def _about_changed_days(last_day: str, findings: Sequence[Finding]) -> Iterator[Headline]:
    own = [finding for finding in findings if finding.day == last_day]
    earlier = [finding for finding in findings if finding.day not in (None, last_day)]
    if own:
        changes = " ".join(dict.fromkeys(map(_describe_change, own)))
        text = f"The last day, {last_day}, differs from the earlier ones. {changes}"
        yield Headline(text, "days", {"day": last_day}, is_warning=True)
    if earlier:
        days = list(dict.fromkeys(str(finding.day) for finding in earlier))
        text = f"{format_count(len(days), 'earlier day')} crossed a limit: {join_names(days)}."
        if not own:
            text = f"The last day, {last_day}, crossed no limit, but {text}"
        if columns := Counter(name for finding in earlier for name in finding.columns):
            text += (
                f" Changes were found in {join_names([name for name, _ in columns.most_common()])}."
            )
        yield Headline(text, "days", {"day": days[0]}, is_warning=True)


def _about_steady_days(day_count: int, findings: Sequence[Finding]) -> Iterator[Headline]:
    if day_count == 1:
        yield Headline("There is only one day, so drift could not be checked.", "days")
    elif not any(finding.day for finding in findings):
        text = (
            "No day differs from the earlier ones by more than the limits allow. Smaller changes "
            "are not ruled out, and a day with few rows can hide larger ones."
        )
        yield Headline(text, "days")


def _describe_change(finding: Finding) -> str:
    """Returns a day's finding as a short sentence, without the day's name or a list of figures."""
    columns = join_names(finding.columns)
    match finding.kind:
        case "nulls":
            return f"The share of missing cells jumped in {columns}."
        case "psi":
            return f"The distribution of values moved in {columns}."
        case "segments":
            return "The clusters' shares of the rows moved."
        case "unseen":
            return f"Values that no earlier day has are common in {columns}."
    text = finding.text.removeprefix(f"{finding.day}: ")
    if finding.kind in ("small_day", "no_labels"):
        return f"It has {text}"
    return text[0].upper() + text[1:]


def _about_the_models(models: Sequence[Document]) -> Iterator[Headline]:
    """Names the best of the largest set of models that share their validation rows."""
    by_validation: dict[str, list[Document]] = defaultdict(list)
    for model in models:
        if not model["withdrawn"] and not model["model_saw_validation"]:
            by_validation[model["validation"]].append(model)
    if not by_validation:
        return
    rivals = max(by_validation.values(), key=len)
    best, *others = sorted(rivals, key=lambda model: model["log_loss"])
    if others:
        text = (
            f"Of the {len(rivals)} models validated on the same {best['validation']}, "
            f"{best['name']} has the lowest prediction error (log loss): {best['log_loss']:.4f}."
        )
    else:
        text = (
            f"On {best['validation']}, the model {best['name']} has a prediction error "
            f"(log loss) of {best['log_loss']:.4f}."
        )
    is_useless = best["log_loss"] >= best["baseline_log_loss"]
    text += (
        f" Predicting the average click rate for every row gives {best['baseline_log_loss']:.4f}"
        f"{', so the model is no better than that' if is_useless else ''}."
    )
    if best["transform_saw_validation"]:
        text += " Its transform was fitted on these rows too, which can flatter it."
    if others:
        text += (
            f" The next is {others[0]['name']} with {others[0]['log_loss']:.4f}, and a small lead "
            "can be chance."
        )
    yield Headline(text, "models", {"model": best["name"]}, is_warning=is_useless)


def _about_the_clusterings(clusterings: Sequence[Document]) -> list[Headline]:
    """Returns a headline for each current clustering, by falling gap between its click rates."""
    ranked = []
    for clustering in clusterings:
        if clustering["is_outdated"]:
            continue
        name = clustering["name"]
        profiles = clustering["profiles"]
        groups = [
            _Group(_cluster_words(profile), profile["size"], profile["clicks"])
            for profile in profiles
            if profile["clicks"] is not None
        ]
        sentences = []
        gap = 0.0
        if extremes := _extremes(groups, clustering["rows"]):
            low, high = extremes
            gap = high.rate - low.rate
            sentences.append(
                f"In the clustering “{name}”, the click rate is {high.rate:.1%} in {high.words} "
                f"({high.rows:,} rows) and {low.rate:.1%} in {low.words} ({low.rows:,} rows)."
            )
        if count := sum(bool(profile["is_missing_pattern"]) for profile in profiles):
            subject = f"{format_count(count, 'cluster')} of the clustering “{name}”"
            sentences.append(f"Missing cells are what mainly sets {subject} apart.")
        if sentences:
            ranked.append((gap, Headline(" ".join(sentences), f"clusters-{name}")))
    return [headline for _, headline in sorted(ranked, key=lambda pair: -pair[0])]


def _cluster_words(profile: Document) -> str:
    return f"“{profile['name']}”" if profile["name"] else f"cluster {profile['cluster']}"


def _about_the_strongest_column(columns: Sequence[Document]) -> Iterator[Headline]:
    """Contrasts two click rates in the most informative column that has a clear contrast.

    Lists are left out, since their items are not independent rows.
    """
    informative = [each for each in columns if each["mutual_information"] and "items" not in each]
    for column in sorted(informative, key=lambda column: -column["mutual_information"]):
        groups = list(_groups_of_values(column))
        if extremes := _extremes(groups, sum(group.rows for group in groups), len(informative)):
            low, high = extremes
            text = (
                f"The click rate varies with {column['name']}: it is {high.rate:.1%} where the "
                f"value is {high.words}, and {low.rate:.1%} where it is {low.words}."
            )
            yield Headline(text, "columns", {"column": column["name"]})
            return


def _groups_of_values(column: Document) -> Iterator[_Group]:
    rates = column["click_rates"]
    yield _Group("missing", rates["missing"]["rows"], rates["missing"]["clicks"])
    if column["kind"] != "numeric":
        for each in rates["by_value"]:
            yield _Group(f"“{each['value']}”", each["rows"], each["clicks"])
        return
    lower = None
    for each in rates["by_quantile"]:
        upper = f"{each['to']:,}"
        if each["to"] == column["min"]:
            words = upper
        elif lower is None:
            words = f"at most {upper}"
        elif each["to"] == column["max"]:
            words = f"above {lower}"
        else:
            words = f"above {lower} and at most {upper}"
        yield _Group(words, each["rows"], each["clicks"])
        lower = upper


def _extremes(
    groups: Sequence[_Group], total_rows: int, searches: int = 1
) -> tuple[_Group, _Group] | None:
    """Returns the large groups with the lowest and highest click rates, if those clearly differ.

    The likelihood-ratio test is corrected for all the pairs of groups that could have been chosen,
    in this search and in the other `searches` like it.
    """
    large = [group for group in groups if group.rows >= max(MIN_ROWS, MIN_SHARE * total_rows)]
    if len(large) < 2:
        return None
    low = min(large, key=lambda group: group.rate)
    high = max(large, key=lambda group: group.rate)
    rows, clicks = np.array([[low.rows, high.rows], [low.clicks, high.clicks]])
    statistic = 2 * math.log(2) * rows.sum() * mutual_information(rows, clicks)
    p_value = math.erfc(math.sqrt(statistic / 2))
    is_clear = p_value * math.comb(len(large), 2) * searches < MAX_FALSE_CLAIMS
    return (low, high) if is_clear else None


def _about_useless_columns(findings: Sequence[Finding]) -> Iterator[Headline]:
    for finding in findings:
        if finding.day or finding.kind in _LABEL_KINDS:
            continue
        names = join_names(finding.columns)
        text = {
            "empty": f"No row has a value in {names}.",
            "constant": f"Only one value occurs in {names}, apart from any missing cells.",
        }.get(finding.kind, finding.text)
        yield Headline(text, "columns", is_warning=True)


def _about_missing_cells(columns: Sequence[Document], rows: int) -> Iterator[Headline]:
    sparse = [column for column in columns if MOSTLY * rows < column["nulls"] < rows]
    sparse.sort(key=lambda column: -column["nulls"])
    if sparse:
        names = join_names([column["name"] for column in sparse])
        text = (
            f"{names} {'is' if len(sparse) == 1 else 'are each'} missing in over half of the rows."
        )
        yield Headline(text, "columns", {"column": sparse[0]["name"]})
