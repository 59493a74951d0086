"""This module writes a job's batch script.

The script is plain shell, so a job in a container needs clickmill only in the image.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from clickmill.errors import UsageError
from clickmill.runtime.slurm.rank_info import RANK_VARIABLE

WARNING_SECONDS = 30
"""How long before the time limit Slurm signals the job. It may do so up to a minute sooner."""
MAX_REQUEUES = 100
STATUS_LINE_PREFIX = "clickmill ended with status"
"""The start of the script's last log line, which `submitting.follow` looks for."""

_LONG_NAME_BY_LETTER = {
    "A": "account",
    "c": "cpus-per-task",
    "e": "error",
    "G": "gpus",
    "J": "job-name",
    "k": "no-kill",
    "N": "nodes",
    "o": "output",
    "p": "partition",
    "t": "time",
}

_TRAP_SETUP_ERRORS = (
    """trap 'echo "Error: this set-up line failed: $BASH_COMMAND" >&2; exit 1' ERR"""
)

_RUN_STEPS = f"""\
[[ $out_of_time ]] && finish 75
launch=$SLURM_JOB_ID-${{SLURM_RESTART_COUNT:-0}}-$RANDOM$RANDOM
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# Each node has a step of its own, so that losing one node does not end the others.
steps=()
for rank in "${{!nodes[@]}}"; do
  {RANK_VARIABLE}="$launch $rank $SLURM_JOB_NODELIST" \\
    srun --overlap --nodes=1 --ntasks=1 --nodelist="${{nodes[rank]}}" --export=ALL "${{job[@]}}" &
  steps+=($!)
done

# Only the client is warned of the time limit. A trap interrupts `wait`, so it runs in a loop.
client=${{steps[client_rank]}}
trap 'out_of_time=1; kill -USR1 "$client"' USR1
trap : TERM
while kill -0 "$client" 2>/dev/null; do wait "$client"; done
wait "$client"
status=$?
# Status 138 means that USR1 came before the client could handle it. Status 75 means "stopped".
[[ $out_of_time && $status == 138 ]] && status=75

# The other ranks stop by themselves, unless their node is lost.
for _ in {{1..25}}; do
  [[ -n $(jobs -pr) ]] && sleep 0.2
done
finish "$status"
"""

_LOG_STATUS = f'''  echo "{STATUS_LINE_PREFIX} $1${{out_of_time:+, out of time}}" >&2'''
_REQUEUE = f"""\
  if [[ $out_of_time && $1 == 75 && ${{SLURM_RESTART_COUNT:-0}} -lt {MAX_REQUEUES} ]]; then
    scontrol requeue "$SLURM_JOB_ID"
  fi"""


@dataclass(frozen=True)
class BatchScript:
    """A batch script that runs one rank of a command on each node of the job."""

    command: Sequence[str]
    """The command that each rank runs. It may start with further options for srun."""
    directives: Mapping[str, str | int | bool | None]
    """The #SBATCH options by long name. True gives a bare flag, and None or False gives nothing."""
    variables: Mapping[str, str]
    """The environment variables to export."""
    added: Sequence[str] = ()
    """The user's own #SBATCH lines. Each replaces a directive of the same name."""
    dropped: Sequence[str] = ()
    """The names of directives to leave out."""
    setup: Sequence[str] = ()
    """Shell lines to run first. If one fails, the job fails."""
    client_rank: int = 0
    """The rank whose exit status becomes the job's."""

    def render(self) -> str:
        """Returns the text of the script. Raises UsageError for a bad added or dropped line."""
        directives = self._directive_lines()
        header = ["#!/bin/bash", *(f"#SBATCH {line}" for line in directives)]

        setup = ["out_of_time=", "trap 'out_of_time=1' USR1"]
        if self.setup:
            setup += [_TRAP_SETUP_ERRORS, *self.setup, "trap - ERR"]

        job = [f"export {name}={_shell_quote(value)}" for name, value in self.variables.items()]
        job.append(f"job=({' '.join(map(_shell_quote, self.command))})")

        finish = ["finish() {", _LOG_STATUS]
        if "--requeue" in directives:
            finish.append(_REQUEUE)
        finish += ['  exit "$1"', "}"]

        steps = [f"client_rank={self.client_rank}", _RUN_STEPS]
        return "\n\n".join("\n".join(lines) for lines in (header, setup, job, finish, steps))

    def _directive_lines(self) -> list[str]:
        """Returns the option of each #SBATCH line, after the user's additions and removals."""
        defaults = {
            "job-name": "clickmill",
            "output": "clickmill-%j.log",
            "open-mode": "append",
            "ntasks-per-node": 1,
            "no-kill": True,
            "signal": f"B:USR1@{WARNING_SECONDS}",
        }
        line_by_name = {}
        for name, value in {**defaults, **self.directives}.items():
            if value is True:
                line_by_name[name] = f"--{name}"
            elif value is not None and value is not False:
                line_by_name[name] = f"--{name}={_sbatch_quote(str(value))}"

        for dropped in self.dropped:
            name = _long_name(dropped if dropped.startswith("-") else f"--{dropped}")
            if name not in line_by_name:
                raise UsageError(
                    f"--drop-sbatch {dropped}: the script has no such line.\n"
                    f"It has: {', '.join(line_by_name)}."
                )
            del line_by_name[name]

        added = [line.removeprefix("#SBATCH").strip() for line in self.added]
        for line in *added, *line_by_name.values():
            if not line.startswith("-") or not line.isprintable():
                raise UsageError(
                    f"{line!r} cannot be an #SBATCH line.\nGive one option, such as --mem=64G."
                )
        added_names = {_long_name(line) for line in added}
        if "gpus" in added_names:
            raise UsageError(
                "sbatch's --gpus cannot be used, because each node's step would ask for all of "
                "them.\nUse --gpus-per-node."
            )
        kept = [line for name, line in line_by_name.items() if name not in added_names]
        return kept + added


def _long_name(option: str) -> str:
    """Returns the long name of an sbatch option. Both `--nodes=2` and `-N2` give "nodes"."""
    if option.startswith("--"):
        return re.split(r"[=\s]", option[2:])[0]
    return _LONG_NAME_BY_LETTER.get(option[1:2], option)


def _sbatch_quote(value: str) -> str:
    """Quotes a value for an #SBATCH line, whose rules differ from a shell's."""
    if re.fullmatch(r"[\w%@:,./+-]+", value):
        return value
    escaped = re.sub(r'(["\\])', r"\\\1", value)
    return f'"{escaped}"'


def _shell_quote(text: str) -> str:
    """Quotes text for bash on a single line, since sbatch refuses a script with a CRLF in it."""
    if text.isprintable():
        return shlex.quote(text)
    escaped = "".join(f"\\x{byte:02x}" for byte in text.encode(errors="surrogateescape"))
    return f"$'{escaped}'"
