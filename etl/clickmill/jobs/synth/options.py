"""The options of `synth`."""

from dataclasses import dataclass

from clickmill.jobs.command import BackendUse, Command
from clickmill.jobs.declaration import option
from clickmill.jobs.options import RuntimeOptions
from clickmill.jobs.validation import DAY_NUMBERS, SEED, one_of, whole_number


@dataclass(frozen=True, kw_only=True)
class SynthOptions(RuntimeOptions):
    """The options that say which synthetic days to write."""

    days: str = option(DAY_NUMBERS, "Write the days with these numbers.", default="0-1")
    rows: int = option(whole_number(1), "Write this many rows in each day.", default=1_000_000)
    format: str = option(
        one_of("text", "gzip", "parquet"), "Store the days in this file format.", default="text"
    )
    seed: int = option(SEED, "Seed the generator. The same seed gives the same rows.", default=0)


COMMAND = Command(
    "synth",
    SynthOptions,
    backend_use=BackendUse.CPU_ONLY,
    task_modules=("clickmill.jobs.synth.tasks",),
    starts_workers_early=True,
)
