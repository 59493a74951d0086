"""Works out the settings of a training run."""

from pathlib import Path
from typing import Any

import msgspec

from clickmill.errors import UsageError
from clickmill.jobs.train.options import TrainOptions
from clickmill.models.settings import SHAPE_SETTINGS, ModelSettings, parse_settings, presets
from clickmill.models.stored import Model
from clickmill.storage import toml


def given_settings(options: TrainOptions, parent: Model | None) -> ModelSettings:
    """A flag overrides the file, the file the preset, and the preset the model to continue."""
    values: dict[str, Any] = {}
    if options.preset is not None:
        values |= parse_settings(presets()[options.preset], options.preset)
    if options.config is not None:
        values |= parse_settings(toml.read_text(Path(options.config)), options.config)
    values |= {
        name: getattr(options, name)
        for name in ModelSettings.__struct_fields__
        if name in options.given
    }
    if parent is None:
        if "model" not in values:
            raise UsageError("--model is needed: lr, fm, wdl, deepfm, dcn, dcnv2 or dlrm.")
        return ModelSettings(**values)
    before = parent.metadata.settings
    for name in SHAPE_SETTINGS:
        if values.get(name, getattr(before, name)) != getattr(before, name):
            raise UsageError(
                f"--from continues a model whose {name} is {getattr(before, name)}, and that "
                "cannot change.\nLeave it out, or train a new model."
            )
    return msgspec.structs.replace(before, **dict.fromkeys(parent.metadata.suited) | values)


def suited_settings(settings: ModelSettings, rows: int) -> ModelSettings:
    """Fills in the settings that depend on the number of training rows."""
    settings = settings.auto_tuned(rows)
    if (settings.holdout_rows or 0) > rows // 2:
        raise UsageError(f"--holdout-rows is over half of the {rows:,} training rows. Lower it.")
    return settings
