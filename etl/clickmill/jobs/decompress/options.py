"""The options of `decompress`."""

from dataclasses import dataclass

from clickmill.jobs.command import BackendUse, Command
from clickmill.jobs.declaration import option
from clickmill.jobs.options import RuntimeOptions
from clickmill.jobs.validation import SWITCH


@dataclass(frozen=True, kw_only=True)
class DecompressOptions(RuntimeOptions):
    """The options that say what becomes of an archive once it is unpacked."""

    keep: bool = option(SWITCH, "Keep each archive beside its unpacked files.", default=False)


COMMAND = Command("decompress", DecompressOptions, backend_use=BackendUse.CPU_ONLY)
