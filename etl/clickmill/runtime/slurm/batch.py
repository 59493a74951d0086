"""Writes a job's batch script. It is plain shell, so the nodes need clickmill only in the image."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from clickmill.errors import UsageError
from clickmill.runtime.slurm.rank_info import PLACE_VARIABLE

WARNING_SECONDS = 30
"""Slurm may send the signal up to a minute sooner."""
MAX_REQUEUES = 100
ENDING = "clickmill ended with status"

_SHORT_NAMES = {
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

_SETUP_BEGINS = """trap 'echo "Error: this set-up line failed: $BASH_COMMAND" >&2; exit 1' ERR"""

_STEPS = f"""\
[[ $out_of_time ]] && finish 75
launch=$SLURM_JOB_ID-${{SLURM_RESTART_COUNT:-0}}-$RANDOM$RANDOM
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# Each node has a step of its own, so that a lost node ends no other.
steps=()
for rank in "${{!nodes[@]}}"; do
  {PLACE_VARIABLE}="$launch $rank $SLURM_JOB_NODELIST" \\
    srun --overlap --nodes=1 --ntasks=1 --nodelist="${{nodes[rank]}}" --export=ALL "${{job[@]}}" &
  steps+=($!)
done

# Only the client hears of the time limit. A trap interrupts the wait, which then goes on.
client=${{steps[client_rank]}}
trap 'out_of_time=1; kill -USR1 "$client"' USR1
trap : TERM
while kill -0 "$client" 2>/dev/null; do wait "$client"; done
wait "$client"
status=$?
# The signal came before the client could handle it.
[[ $out_of_time && $status == 138 ]] && status=75

# The other ranks stop by themselves, unless their node is lost.
for _ in {{1..25}}; do
  [[ -n $(jobs -pr) ]] && sleep 0.2
done
finish "$status"
"""

_SAY_STATUS = f'''  echo "{ENDING} $1${{out_of_time:+, out of time}}" >&2'''
_REQUEUE = f"""\
  if [[ $out_of_time && $1 == 75 && ${{SLURM_RESTART_COUNT:-0}} -lt {MAX_REQUEUES} ]]; then
    scontrol requeue "$SLURM_JOB_ID"
  fi"""


@dataclass(frozen=True)
class Batch:
    command: Sequence[str]
    """What each rank's srun runs, after any further options of srun's."""
    directives: Mapping[str, str | int | bool | None]
    """By sbatch's long names. True is a switch, and None or False is left out."""
    variables: Mapping[str, str]
    added: Sequence[str] = ()
    dropped: Sequence[str] = ()
    setup: Sequence[str] = ()
    client_rank: int = 0

    def script(self) -> str:
        directives = self._directives()
        exports = [f"export {name}={_word(value)}" for name, value in self.variables.items()]
        setup = [_SETUP_BEGINS, *self.setup, "trap - ERR"] if self.setup else []
        requeue = [_REQUEUE] * ("--requeue" in directives)
        sections = [
            ["#!/bin/bash", *(f"#SBATCH {line}" for line in directives)],
            ["out_of_time=", "trap 'out_of_time=1' USR1", *setup],
            [*exports, f"job=({' '.join(map(_word, self.command))})"],
            ["finish() {", _SAY_STATUS, *requeue, '  exit "$1"', "}"],
            [f"client_rank={self.client_rank}", _STEPS],
        ]
        return "\n\n".join(map("\n".join, sections))

    def _directives(self) -> list[str]:
        standing = {
            "job-name": "clickmill",
            "output": "clickmill-%j.log",
            "open-mode": "append",
            "ntasks-per-node": 1,
            "no-kill": True,
            "signal": f"B:USR1@{WARNING_SECONDS}",
        }
        lines = {
            name: f"--{name}" if value is True else f"--{name}={_quoted(str(value))}"
            for name, value in {**standing, **self.directives}.items()
            if value is not None and value is not False
        }
        for name in self.dropped:
            if lines.pop(_name_of(name if name.startswith("-") else f"--{name}"), None) is None:
                raise UsageError(
                    f"--drop-sbatch {name}: the script has no such line.\n"
                    f"It has: {', '.join(lines)}."
                )
        added = [line.removeprefix("#SBATCH").strip() for line in self.added]
        for line in *added, *lines.values():
            if not line.startswith("-") or not line.isprintable():
                raise UsageError(
                    f"{line!r} cannot be an #SBATCH line.\nGive one option, such as --mem=64G."
                )
        replaced = set(map(_name_of, added))
        if "gpus" in replaced:
            raise UsageError(
                "Each node's step would ask for all of sbatch's --gpus.\nUse --gpus-per-node."
            )
        return [*(line for name, line in lines.items() if name not in replaced), *added]


def _name_of(line: str) -> str:
    if line.startswith("--"):
        return re.split(r"[=\s]", line[2:])[0]
    return _SHORT_NAMES.get(line[1:2], line)


def _quoted(value: str) -> str:
    """As sbatch reads its lines, which is not as a shell does."""
    if re.fullmatch(r"[\w%@:,./+-]+", value):
        return value
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _word(text: str) -> str:
    """On one line: sbatch refuses a script with a carriage return before a newline."""
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in text.encode(errors="surrogateescape")) + "'"
