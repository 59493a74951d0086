"""Works out a model's settings from the flags, a settings file, a preset and the data."""

from pathlib import Path
from typing import Any

import msgspec

from clickmill.errors import UsageError
from clickmill.jobs.train.options import TrainOptions
from clickmill.models.settings import SHAPE_SETTINGS, ModelSettings, parse_settings, presets
from clickmill.models.stored import Model
from clickmill.storage import toml


def merge_settings(options: TrainOptions, parent: Model | None) -> ModelSettings:
    """Returns the settings that the user asked for. Those still to be auto-tuned are None.

    A flag overrides the --config file, which overrides the preset, which overrides the settings of
    `parent`, the model that --from continues.
    """
    values: dict[str, Any] = {}
    if options.preset is not None:
        values |= parse_settings(presets()[options.preset], options.preset)
    if options.config is not None:
        values |= parse_settings(toml.read_text(Path(options.config)), options.config)
    for name in ModelSettings.__struct_fields__:
        if name in options.given:
            values[name] = getattr(options, name)
    if parent:
        return _inherit_settings(parent, values)
    if "model" not in values:
        raise UsageError("--model is needed: lr, fm, wdl, deepfm, dcn, dcnv2 or dlrm.")
    return ModelSettings(**values)


def names_to_auto_tune(settings: ModelSettings) -> list[str]:
    """Returns the names of the settings that the user left for `auto_tune` to choose."""
    return [
        name
        for name, value in msgspec.structs.asdict(settings).items()
        if value is None and name not in SHAPE_SETTINGS
    ]


def auto_tune(settings: ModelSettings, row_count: int) -> ModelSettings:
    """Returns the settings with those filled in that depend on the number of training rows."""
    settings = settings.auto_tuned(row_count)
    if (settings.holdout_rows or 0) > row_count // 2:
        raise UsageError(
            f"--holdout-rows is over half of the {row_count:,} training rows. Lower it."
        )
    return settings


def _inherit_settings(parent: Model, values: dict[str, Any]) -> ModelSettings:
    """Returns the parent's settings with `values` applied. These may not change its shape."""
    inherited = parent.metadata.settings
    for name in SHAPE_SETTINGS:
        parent_value = getattr(inherited, name)
        if name in values and values[name] != parent_value:
            raise UsageError(
                f"--from continues a model whose {name} is {parent_value}, and that "
                "cannot change.\nLeave that setting out, or train a new model."
            )
    # What was auto-tuned for the parent's rows is reset to None, to be tuned for the new rows.
    reset_values = dict.fromkeys(parent.metadata.suited)
    return msgspec.structs.replace(inherited, **(reset_values | values))
