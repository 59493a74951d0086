"""Checks the options that a job is given, for the command line and for Python alike."""

import math
import numbers
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from clickmill.backends import CPU, GPU
from clickmill.errors import UsageError
from clickmill.jobs.export.formats import FORMATS
from clickmill.jobs.options import (
    DBSCAN,
    KMEANS,
    KMEANS_FIT_OPTIONS,
    NATIVE,
    NEEDED,
    NVTABULAR,
    TRITON,
    ExportOptions,
    PredictOptions,
    TrainOptions,
)
from clickmill.models.settings import MODEL_NAME, Settings, presets
from clickmill.prepared import splits
from clickmill.runtime.executors.cuda import UCX_TRANSPORTS
from clickmill.runtime.trust import ALL_NETWORKS, UCX_REFUSAL
from clickmill.storage import toml
from clickmill.transform.recipe import built_in_recipes
from clickmill.units import parse_bytes

MAX_PART_ROWS = 1 << 26
MIN_VOCAB = 3
MAX_FITS = 100
MAX_SHARDS = 100_000


def check_algorithm(algorithm: str, options: Mapping[str, Any]) -> None:
    """Only a workspace knows which one is in force."""
    owners = dict.fromkeys(("k", "n_init", "centers", "max_iter", "tol"), KMEANS)
    owners |= dict.fromkeys(("eps", "min_samples", "sample"), DBSCAN)
    for name in sorted(owners.keys() & options.keys()):
        if owners[name] != algorithm:
            raise UsageError(
                f"{_flag(name)} is for --algorithm {owners[name]}, and {algorithm} is in force.\n"
                "Add that, or leave it out."
            )


def checked(given: Mapping[str, Any], allowed: Any) -> dict[str, Any]:
    """The options that were given, each in its plain form. All problems are reported together."""
    options, checks = {}, _CHECKS | _OWN_CHECKS.get(allowed, {})
    needed = NEEDED.get(allowed, ())
    problems = [f"{_flag(name)} is needed." for name in needed if given.get(name) is None]
    for name, value in given.items():
        if name not in allowed.__optional_keys__:
            valid = ", ".join(sorted(allowed.__optional_keys__))
            problems.append(f"There is no option {name} here. The options are: {valid}.")
        elif value is not None:
            try:
                options[name] = checks[name](value)
            except _Unfit as wanted:
                shown = "" if name == "token" else f", not {value!r}"
                problems.append(f"{_flag(name)} must be {wanted}{shown}.")
    if "transform" in options:
        problems += [
            f"--transform applies an earlier fit, so {_flag(name)} would have no effect. "
            "Leave one of them out."
            for name in ("min_count", "max_vocab", "fit_days")
            if name in options
        ]
    if "centers" in options:
        problems += [
            f"--centers takes an earlier fit, so {_flag(name)} would have no effect. Leave one of "
            "them out."
            for name in sorted(KMEANS_FIT_OPTIONS & options.keys())
        ]
    if "source" in options:
        problems += [
            f"{_flag(name)} is for the Hub, and --source names a mirror. Leave one of them out."
            for name in ("max_parts", "revision")
            if name in options
        ]
    if "days" not in options and (named := {"source", "max_parts", "revision"} & options.keys()):
        problems.append(f"{_flag(min(named))} needs the days to download, such as --days 0-3.")
    if allowed is TrainOptions and (given.get("valid_days") is None) == (
        given.get("valid_fraction") is None
    ):
        problems.append("Give either --valid-days or --valid-fraction.")
    if allowed is ExportOptions and "format" in options:
        is_model = options["format"] == TRITON
        others = {"split", "valid_days", "shuffle", "seed", "shards"} if is_model else {"model"}
        problems += [
            f"{_flag(n)} is not for --format {options['format']}."
            for n in sorted(others & options.keys())
        ]
        problems += ["--format triton needs --model."] * (is_model and "model" not in options)
    if {"token", "token_file"} <= options.keys():
        problems.append("Give either --token or --token-file, not both.")
    for_gpus = [_flag(name) for name in ("gpus", "rmm_pool_size", "ucx") if name in options]
    if "scheduler" in options:
        problems += [
            f"{flag} is for workers that clickmill starts, and --scheduler names others. Leave one "
            "of them out."
            for flag in for_gpus
        ]
    if "ucx" in options and options.get("trusted_network") != ALL_NETWORKS:
        problems.append(UCX_REFUSAL)
    if "device_memory_limit" in options:
        for_gpus.append("--device-memory-limit")
    if options.get("solver") == "cuml":
        for_gpus.append("--solver cuml")
    if options.get("backend") == CPU:
        problems += [f"{flag} needs a GPU, and --backend is cpu." for flag in for_gpus]
    if problems:
        raise UsageError("\n".join(problems))
    return options | ({"backend": GPU} if for_gpus else {})


def is_utf8(path: str) -> bool:
    """pyarrow spells every path in UTF-8, so it finds only those that the locale spells so too."""
    return path.encode(errors="replace") == path.encode(sys.getfilesystemencoding(), "namereplace")


class _Unfit(Exception):  # noqa: N818
    """Carries what the value should have been."""


def _flag(name: str) -> str:
    return {"k": "-k", "from_model": "--from"}.get(name, "--" + name.replace("_", "-"))


def _whole(least: int, most: int = 2**63 - 1) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
            raise _Unfit(f"a whole number of at least {least}")
        if int(value) > most:
            raise _Unfit(f"at most {most:,}")
        return int(value)

    return check


def _one_of(*choices: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if value not in choices:
            raise _Unfit(" or ".join(choices))
        return str(value)

    return check


def _switch(value: Any) -> bool:
    if value not in (True, False):
        raise _Unfit("true or false")
    return bool(value)


def _text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise _Unfit("a path or address")
    if not is_utf8(os.fsdecode(value)):
        raise _Unfit("UTF-8 text (in another locale, set PYTHONUTF8=1)")
    return str(os.fspath(value))


def _path(value: Any) -> str:
    return _text(os.path.abspath(os.path.expanduser(_text(value))))


def _name_or_file(names: Callable[[], Iterable[str]]) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if isinstance(value, str) and value in names():
            return value
        is_path = isinstance(value, str | os.PathLike) and os.fspath(value)
        if not is_path or not (_text(value).endswith(".toml") or os.path.isfile(_path(value))):
            raise _Unfit(f"{', '.join(names())} or a TOML file")
        return _path(value)

    return check


def _output(value: Any) -> str:
    if "://" in _text(value) or not _path(value).isprintable():
        raise _Unfit("a local path of printable UTF-8")
    return _path(value)


def _program(value: Any) -> str:
    """A bare name is looked up on the PATH."""
    return _path(value) if os.sep in _text(value) else _text(value)


def _size(value: Any) -> int:
    size = parse_bytes(str(value))
    if not size:
        raise _Unfit("a size such as 2GB or 1.5GiB")
    return size


def _max_vocab(value: Any) -> int:
    if 0 < (cap := _whole(0)(value)) < MIN_VOCAB:
        raise _Unfit(f"at least {MIN_VOCAB}, for the reserved ids, or 0 for no cap")
    return cap


def _tolerance(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise _Unfit("a number of at least 0")
    return float(value)


def _distance(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1e100:
        raise _Unfit("a distance, or 0 to have one chosen")
    return float(value)


def _listed(value: Any) -> str:
    listed = isinstance(value, Iterable) and not isinstance(value, str)
    return ",".join(map(str, value)) if listed else str(value)


def _cluster_counts(value: Any) -> int | tuple[int, ...]:
    spans = [
        re.fullmatch(r" *([0-9]{1,9})(?:-([0-9]{1,9}))? *", each)
        for each in _listed(value).split(",")
    ]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) for span in spans if span]
    if len(ranges) < len(spans) or not all(each and each.start for each in ranges):
        raise _Unfit("a whole number of at least 1, a list such as 4,8,16 or a range such as 2-20")
    if sum(map(len, ranges)) > MAX_FITS:
        raise _Unfit(f"at most {MAX_FITS} numbers")
    counts = sorted({k for each in ranges for k in each})
    return tuple(counts) if len(counts) > 1 else counts[0]


def _columns(value: Any) -> tuple[str, ...]:
    """Splits the list. Only the workspace's schema can tell whether the columns exist."""
    names = tuple(name.strip() for name in _listed(value).split(","))
    if len({name.lower() for name in names}) < len(names):
        raise _Unfit("all, or different dense columns")
    return names


def _split(value: Any) -> str:
    text = _listed(value)
    if text not in (splits.NONE, splits.BY_DAY, splits.HALVES) and not splits.parse_fractions(text):
        raise _Unfit("none, day, halves, or two or three shares such as 0.9,0.1 or 8:1:1")
    return text


def _fraction(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise _Unfit("a number between 0 and 1")
    return float(value)


def _positive(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise _Unfit("a number above 0")
    return float(value)


def _word(value: Any) -> str:
    """A Kubernetes secret that was made from a file keeps its line end."""
    if not isinstance(value, str) or not re.fullmatch("[!-~]+", value.strip()):
        raise _Unfit("one word of ASCII")
    return value.strip()


def _name(value: Any) -> str:
    if not isinstance(value, str) or not MODEL_NAME.fullmatch(value):
        raise _Unfit("a letter or digit, then up to 99 of those, dots, hyphens or underscores")
    return value


def _setting(kind: Any) -> Callable[[Any], Any]:
    """As in a file of settings, but a list may also be text with commas."""

    def check(value: Any) -> Any:
        wanted = toml.describe(msgspec.inspect.type_info(kind))
        if wanted.startswith("a list"):
            value = [each.strip() for each in _listed(value).split(",") if each]
        try:
            return msgspec.convert(getattr(value, "item", lambda: value)(), kind, strict=False)
        except msgspec.ValidationError:
            raise _Unfit(wanted) from None

    return check


def _gpus(value: Any) -> int | tuple[str, ...]:
    text = _listed(value)
    if re.fullmatch("[1-9][0-9]{0,3}", text) and isinstance(value, str | int):
        return int(text)
    ids = tuple(each.strip() for each in text.removesuffix(",").split(","))
    are_ids = all(re.fullmatch(r"[0-9]+|(GPU|MIG)-[\w/-]+", each) for each in ids)
    if not are_ids or len(set(ids)) < len(ids) or value in (0, "0"):
        raise _Unfit('a number of GPUs, or a list of their ids, such as "0,2" or "0,"')
    return ids


def _transports(value: Any) -> tuple[str, ...]:
    names = tuple(name.strip() for name in _listed(value).split(","))
    if not set(names) <= set(UCX_TRANSPORTS):
        raise _Unfit(f"a list of {', '.join(UCX_TRANSPORTS)}")
    return names


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "workers": _whole(1),
    "memory_limit": _size,
    "scheduler": _text,
    "backend": _one_of("auto", CPU, GPU),
    "gpus": _gpus,
    "device_memory_limit": _size,
    "rmm_pool_size": _size,
    "ucx": _transports,
    "trusted_network": _text,
    "solver": _one_of("auto", "native", "cuml"),
    "quiet": _switch,
    "scratch_dir": _path,
    "replace": _switch,
    "part_rows": _whole(1, MAX_PART_ROWS),
    "bad_rows": _one_of("stop", "skip"),
    "pad_short_rows": _switch,
    "source": _text,
    "max_parts": _whole(1),
    "revision": _text,
    "keep": _switch,
    "recipe": _name_or_file(built_in_recipes),
    "engine": _one_of(NATIVE, NVTABULAR),
    "nvtabular_python": _program,
    "min_count": _whole(1),
    "max_vocab": _max_vocab,
    "fit_days": _listed,
    "transform": _path,
    "algorithm": _one_of(KMEANS, DBSCAN),
    "eps": _distance,
    "min_samples": _whole(1),
    "sample": _whole(1),
    "k": _cluster_counts,
    "n_init": _whole(0, 1000),
    "centers": _path,
    "seed": _whole(0),
    "max_iter": _whole(1),
    "tol": _tolerance,
    "embedding_dim": _whole(1, 1 << 20),
    "embedding_budget": lambda value: 0 if value in (0, "0") else _size(value),
    "min_day_share": _tolerance,
    "max_click_change": _tolerance,
    "max_null_change": _tolerance,
    "max_psi": _tolerance,
    "max_unseen": _tolerance,
    "columns": _columns,
    "labels": _switch,
    "days": _listed,
    "rows": _whole(1),
    "format": _one_of("text", "gzip", "parquet"),
    "out": _output,
    "split": _split,
    "valid_days": _listed,
    "shuffle": _switch,
    "shards": _whole(1, MAX_SHARDS),
    "train_days": _listed,
    "valid_fraction": _fraction,
    "valid_rows": _whole(1),
    "name": _name,
    "model": _text,
    "from_model": _text,
    "preset": lambda value: _one_of(*presets())(value),
    "config": _path,
    "checkpoint_seconds": _positive,
    "batch_size": _whole(1),
    "rank": _whole(0),
    "world_size": _whole(1),
    "host": _text,
    "port": _whole(0, 65_535),
    "token": _word,
    "token_file": _path,
    "no_auth": _switch,
    "labelled": _switch,
    "tls_cert": _path,
    "tls_key": _path,
    "store": _text,
    "cache_size": _size,
    "max_body": _size,
    "max_rows": _whole(1),
    "max_queue": _whole(1),
    "remove": _switch,
    "to": _whole(1),
}
_OWN_CHECKS: dict[Any, dict[str, Callable[[Any], Any]]] = {
    ExportOptions: {"format": _one_of(*FORMATS, TRITON)},
    PredictOptions: {"bad_rows": _one_of("stop", "null", "skip")},
    TrainOptions: {field.name: _setting(field.type) for field in msgspec.structs.fields(Settings)},
}
