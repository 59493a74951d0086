"""Works out which files of the requested days still have to be downloaded."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from clickmill.errors import WorkspaceError
from clickmill.jobs.download.mirror import find_mirror_file
from clickmill.jobs.download.options import DownloadOptions
from clickmill.jobs.download.transfer import SourceFile
from clickmill.jobs.scan.inputs import make_day_finder, remembered_days
from clickmill.jobs.session import Session
from clickmill.sources import download_records
from clickmill.sources.discovery.day import Day
from clickmill.sources.discovery.names import hub_folder
from clickmill.sources.download_records import DownloadRecord, read_record
from clickmill.sources.synthetic_marker import read_marker
from clickmill.storage.files import find_intact_files
from clickmill.workspace.layout import RAW

if TYPE_CHECKING:
    from clickmill.jobs.download.hub import Hub


@dataclass(frozen=True, kw_only=True)
class PendingDay:
    """A day that is missing, incomplete or out of date in crit_orig/."""

    number: int
    record: DownloadRecord
    """The day's new download record, to which each file is added as it arrives."""
    files: Sequence[SourceFile]
    """The files to download or to verify."""
    replaceable_names: Collection[str]
    """The files that clickmill downloaded earlier, and may therefore overwrite."""
    obsolete_names: Collection[str]
    """Those of the earlier files that the source does not list, and that will be deleted."""
    is_replacement: bool
    """Whether another version of the day is on disk. It stays until all new files have arrived."""

    @property
    def name(self) -> str:
        """Returns the day's name, such as day_3."""
        return numbered_day_name(self.number)


def numbered_day_name(number: int) -> str:
    """Returns the name of the day with this number, such as day_3."""
    return f"day_{number}"


def find_pending_days(
    session: Session[DownloadOptions], numbers: Sequence[int], skipped_days: Collection[str]
) -> list[PendingDay]:
    """Returns those of the numbered days that need a download, apart from `skipped_days`.

    The source is contacted only if some day needs one.
    """
    options = session.options
    raw_folder = session.layout.root / RAW
    days_elsewhere = {name: day for name, day in remembered_days(session).items() if day.available}
    existing_days = days_elsewhere | make_day_finder(session).days_in(raw_folder)
    _check_no_synthetic_days(session, existing_days)

    missing_numbers = []
    for number in numbers:
        name = numbered_day_name(number)
        if name not in skipped_days and _needs_download(session, number, existing_days.get(name)):
            missing_numbers.append(number)
    if not missing_numbers:
        return []
    if options.source is not None:
        return [
            _pending_from_mirror(options.source, number, raw_folder, is_only_day=len(numbers) == 1)
            for number in missing_numbers
        ]
    from clickmill.jobs.download.hub import Hub  # huggingface_hub is slow to import.

    hub = Hub(options.revision or download_records.recorded_revision(raw_folder))
    return [
        _pending_from_hub(hub, number, raw_folder, options.max_parts) for number in missing_numbers
    ]


def _check_no_synthetic_days(session: Session, existing_days: Mapping[str, Day]) -> None:
    names = [day.name for day in session.workspace.manifest.counted if day.synthetic]
    names += [name for name, day in existing_days.items() if day.available and read_marker(day)]
    if names:
        raise WorkspaceError(
            f"{session.layout.root} has the synthetic day {names[0]}, and real days are "
            "never mixed with synthetic ones.\nUse another --base-dir."
        )


def _needs_download(session: Session[DownloadOptions], number: int, day: Day | None) -> bool:
    """Returns whether a day has files to download or verify. `day` is what exists of it, if any."""
    if day is None:
        return True
    options = session.options
    raw_folder = session.layout.root / RAW
    target_name = f"day_{number}.gz" if options.source is not None else hub_folder(number)
    if day.location != raw_folder / target_name:  # The day is there from another source.
        if download_records.is_partial(day):
            raise WorkspaceError(
                f"Some parts of {day.name} are in {day}.\nLeave out --source to complete "
                "them, or delete them first."
            )
        session.progress.info(f"{day.name} is there already, as {day}")
        return False
    record = read_record(raw_folder, day.name)
    if record is None:  # Another tool fetched these files, so they are verified and completed.
        return True
    if options.revision is not None and options.revision != record.revision:
        return True
    requested_count = min(record.parts, options.max_parts or record.parts)
    return len(_intact_names(raw_folder, record)) < max(requested_count, len(record.files))


def _intact_names(raw_folder: Path, record: DownloadRecord) -> set[str]:
    """Returns the names of the record's files that are on disk and unchanged."""
    intact_paths = find_intact_files(
        {raw_folder / name: file.fingerprint for name, file in record.files.items()}
    )
    return {name for name in record.files if raw_folder / name in intact_paths}


def _pending_from_mirror(
    source: str, number: int, raw_folder: Path, *, is_only_day: bool
) -> PendingDay:
    file = find_mirror_file(source, number, is_only_day=is_only_day)
    old_record = read_record(raw_folder, numbered_day_name(number))
    old_files = old_record.files if old_record else {}
    obsolete_names = old_files.keys() - {file.name}
    return PendingDay(
        number=number,
        record=DownloadRecord(
            download_records.FORMAT, str(file.url), revision=None, parts=1, files=old_files
        ),
        files=[file],
        replaceable_names=set(old_files),
        obsolete_names=obsolete_names,
        is_replacement=bool(obsolete_names),
    )


def _pending_from_hub(
    hub: "Hub", number: int, raw_folder: Path, max_parts: int | None
) -> PendingDay:
    listed_files = hub.list_day_files(number)
    old_record = read_record(raw_folder, numbered_day_name(number))
    old_files = old_record.files if old_record else {}
    is_same_revision = False
    up_to_date_names: set[str] = set()
    if old_record and old_record.revision == hub.revision:
        is_same_revision = True
        up_to_date_names = _intact_names(raw_folder, old_record)

    files = []
    for index, file in enumerate(listed_files):
        is_requested = max_parts is None or index < max_parts
        # A file beyond --max-parts that is on disk would be read with the day, so it counts too.
        if file.name not in up_to_date_names and (
            is_requested or (raw_folder / file.name).exists()
        ):
            files.append(file)

    obsolete_names = old_files.keys() - {file.name for file in listed_files}
    record = DownloadRecord(
        download_records.FORMAT, str(hub.url), hub.revision, len(listed_files), dict(old_files)
    )
    for name in old_files.keys() - up_to_date_names - obsolete_names:
        # The record keeps the file, so that clickmill may replace it, but no longer trusts it.
        record.files[name] = old_files[name].as_unverified()
    return PendingDay(
        number=number,
        record=record,
        files=files,
        replaceable_names=set(old_files),
        obsolete_names=obsolete_names,
        is_replacement=bool(old_files) and not is_same_revision,
    )
