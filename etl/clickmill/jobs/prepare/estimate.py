"""Estimates the memory and the disk space for the work that `prepare` has left to do."""

from collections.abc import Sequence
from dataclasses import replace

from clickmill.jobs.prepare.engines.base import Engine
from clickmill.jobs.prepare.outputs import ParquetOutputs
from clickmill.jobs.prepare.provider import TransformProvider
from clickmill.jobs.requirements import DayWork, Needs, bytes_in, day_needs
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.session import Session
from clickmill.workspace.layout import TRANSFORM


def estimate_needs(
    session: Session,
    outputs: ParquetOutputs,
    provider: TransformProvider,
    engine_type: type[Engine],
) -> Needs:
    """Returns the job's needs. It also marks the days that need counting for a new part size."""
    generations = provider.known_generations
    work = [_work_for_day(state, outputs, generations or []) for state in outputs.states]
    pending_fit = None if generations else (provider.fit_days, provider.settings.min_count)
    needs = day_needs(session, work, pending_fit)
    rows_to_write = sum(day.rows_to_write for day in work)
    engine_bytes = engine_type.extra_scratch_bytes(session.workspace.manifest.schema, rows_to_write)
    output_bytes = needs.output_bytes
    if provider.grows and rows_to_write:  # The grown transform is staged beside the current one.
        output_bytes += bytes_in(session.layout.root / TRANSFORM)
    return replace(
        needs,
        scratch_bytes=needs.scratch_bytes + engine_bytes,
        output_bytes=output_bytes,
        writes_prepared_rows=True,
    )


def _work_for_day(state: DayState, outputs: ParquetOutputs, generations: Sequence[str]) -> DayWork:
    """Returns how many rows of the day have to be written. A new fit changes all of them."""
    counted = state.stored_counts
    rows_to_write = state.rows
    fingerprint = outputs.generation_of(state, generations)
    if fingerprint and counted and state.part_rows == counted.part_rows:
        missing_parts = outputs.files_of(state, fingerprint).missing.values()
        rows_to_write = sum(part.rows for part in missing_parts)
    if rows_to_write:
        # This opens the raw files, and so reports missing ones before any work starts.
        current_cut = state.parts_key
        if counted is None or counted.cut != current_cut:  # The stored part sizes would be wrong.
            state.needs_counting = True
            rows_to_write = state.rows
    return DayWork(state, rows_to_write)
