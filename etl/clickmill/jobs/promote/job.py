"""`promote` makes a version the live one, in one atomic write that running servers follow.

It does not take the workspace's lease, so training can go on.
"""

import time

from clickmill.errors import DataError, UsageError, WorkspaceError
from clickmill.jobs.command import Invocation
from clickmill.jobs.lifecycle import open_session
from clickmill.jobs.promote.options import PromoteOptions
from clickmill.jobs.promote.result import PromoteResult
from clickmill.jobs.session import Session
from clickmill.models.states import VERSION_NAME, locked, read_states, require_version, write_states
from clickmill.models.stored import GateRecord, Model
from clickmill.models.versions import find_model, intact_active_versions, version_name
from clickmill.sources.discovery.names import select_days
from clickmill.units import format_names
from clickmill.workspace.layout import MODELS


def execute(invocation: Invocation[PromoteOptions]) -> PromoteResult:
    """Verifies the version, compares it with the live one if asked to, and makes it live."""
    with open_session(invocation) as session:
        started_at = time.monotonic()
        model = _open_version(session)
        model_folder, number = model.folder.parent, int(model.folder.name)
        compared = read_states(model_folder)
        gate = None
        if session.options.if_better_on is not None and compared.live != number:
            live = next(intact_active_versions(model_folder, compared), None)
            gate = _compare(session, model, live, session.options.if_better_on) if live else None
        is_held_back = gate is not None and not gate.passed

        with locked(model_folder) as states:
            require_version(model_folder, states, number)
            if session.options.if_better_on is not None and states.live != compared.live:
                raise WorkspaceError(
                    f"The live version of {model_folder.name} changed during the comparison, so "
                    "nothing was promoted.\nRun the command again."
                )
            if not is_held_back and states.live != number:
                write_states(model_folder, states.promoted(number))
        return PromoteResult(
            name=model_folder.name,
            version=number,
            path=model.folder,
            held_back=is_held_back,
            live_version=(states.live or number) if is_held_back else number,
            previous_version=states.live,
            comparison=gate.summary if gate else None,
            reused=states.live == number,
            seconds=time.monotonic() - started_at,
        )


def _open_version(session: Session[PromoteOptions]) -> Model:
    models_folder = session.layout.root / MODELS
    model = find_model(models_folder, session.options.model)
    is_here = model.folder.parent.parent.resolve() == models_folder.resolve()
    if not is_here or not VERSION_NAME.fullmatch(model.folder.name):
        raise UsageError(
            f"{model.folder} is not a version in {models_folder}.\n"
            "Name its workspace with --base-dir, or copy it there."
        )
    return model.check()


def _compare(session: Session, model: Model, live: Model, selection: str) -> GateRecord:
    from clickmill.jobs.comparison.day_rows import ALL_ROWS, WorkspaceDays
    from clickmill.jobs.comparison.gate import compare_with_live
    from clickmill.jobs.holdout.learned_days import changed_days, changed_days_warning
    from clickmill.jobs.train.rows import require_labels

    workspace = WorkspaceDays.open(session)
    require_labels(workspace.prepared)
    days = select_days(selection, list(workspace.days))
    if changed := changed_days(model, days, workspace.trained_days(model)):
        session.progress.warn(changed_days_warning(version_name(model), changed))
    contest = compare_with_live(session, workspace, model, live, dict.fromkeys(days, ALL_ROWS))
    if contest.challenger_learned:
        raise DataError(
            f"{version_name(model)} has learned from {format_names(days)}, so it would win "
            "unfairly there.\nGive --if-better-on a day that is new to it."
        )
    verdict = "better than" if contest.is_better else "not better than"
    return contest.record(verdict, passed=contest.is_better)
