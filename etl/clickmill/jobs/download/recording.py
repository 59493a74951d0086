"""Keeps a day's download record up to date while its files arrive."""

from pathlib import Path

from clickmill.jobs.download.pending import PendingDay
from clickmill.jobs.download.transfer import FetchResult, SourceFile, move_into_place
from clickmill.sources.download_records import write_record


class DayRecorder:
    """A recorder of one day's downloaded files. Call `start`, and then `add` for each file.

    The files of a new day are recorded one by one, so an interrupted download keeps them. If the
    download replaces another version of the day, the files wait in the staging folder until all
    have arrived, so the old version stays usable meanwhile.
    """

    def __init__(self, day: PendingDay, raw_folder: Path, staging_dir: Path) -> None:
        self._day = day
        self._raw_folder = raw_folder
        self._staging_dir = staging_dir
        self._waiting_files: list[tuple[SourceFile, FetchResult]] = []

    def start(self) -> None:
        """Deletes the day's obsolete files, and starts its new record.

        If the download replaces another version, `add` does this when the last file arrives.
        """
        if not self._day.is_replacement:
            self._switch_to_new_record()

    def add(self, file: SourceFile, result: FetchResult) -> None:
        """Records a file that has been downloaded and verified."""
        if not self._day.is_replacement:
            self._record_file(file, result)
            return
        self._waiting_files.append((file, result))
        if len(self._waiting_files) == len(self._day.files):
            self._switch_to_new_record()
            for waiting_file, waiting_result in self._waiting_files:
                self._record_file(waiting_file, waiting_result)

    def _switch_to_new_record(self) -> None:
        day = self._day
        for name in day.obsolete_names:
            (self._raw_folder / name).unlink(missing_ok=True)
            del day.record.files[name]
        # Only a day from the Hub has a revision, and such a day has many files. Its record is
        # written first, so that an interrupted download is not mistaken for the whole day.
        if day.record.revision:
            write_record(self._raw_folder, day.name, day.record)

    def _record_file(self, file: SourceFile, result: FetchResult) -> None:
        downloaded = result.downloaded
        if result.is_staged:
            downloaded = move_into_place(file, downloaded, self._raw_folder, self._staging_dir)
        self._day.record.files[file.name] = downloaded
        write_record(self._raw_folder, self._day.name, self._day.record)
