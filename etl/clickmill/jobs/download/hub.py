"""Lists Criteo's Parquet files on the Hugging Face Hub.

huggingface_hub provides the listing, the addresses, the headers and the connections. The files are
downloaded by `transfer.fetch`, because `hf_hub_download` restarts a file in each run and does not
verify its SHA-256.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TypeVar

import httpx2
import huggingface_hub as hf
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from clickmill import __version__
from clickmill.criteo import CRITEO
from clickmill.errors import DataError
from clickmill.jobs.download.published import PARQUET_BYTES_PER_ROW
from clickmill.jobs.download.transfer import CheckResult, SourceFile
from clickmill.sources.discovery.names import hub_folder, is_part_file
from clickmill.sources.readers.parquet import describe_parquet
from clickmill.storage.files import ProgressCallback
from clickmill.storage.remote.base import UrlStatus
from clickmill.storage.remote.http import TIMEOUT_SECONDS, HttpUrl
from clickmill.storage.remote.retries import Retries, TransientError

REPOSITORY = "criteo/CriteoClickLogs"

T = TypeVar("T")

# The library's warnings quote URLs with their secrets. Every failure that matters is raised here.
logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)


@dataclass(frozen=True, repr=False)
class HubUrl(HttpUrl):
    """A URL that is requested through huggingface_hub's HTTP client."""

    hub_headers: dict[str, str] = field(default_factory=dict, compare=False)
    """The headers for each request, which include the user's token if there is one."""

    def client(self) -> httpx2.Client:
        return hf.get_session()

    def headers(self) -> dict[str, str]:
        return self.hub_headers


@dataclass(frozen=True)
class HubFile(SourceFile):
    """One of a day's Parquet files on the Hub."""

    sha256: str | None
    """The checksum that the Hub lists, or None for a file that is not stored in Git LFS."""

    def check(self, path: Path, report: ProgressCallback) -> CheckResult:
        if self.sha256:
            self.verify_checksum(path, "sha256", self.sha256)
        if path.stat().st_size != self.size:
            raise DataError(f"{path} does not have the size that the Hub lists.\nTry again later.")
        row_group_sizes = describe_parquet(path, CRITEO).group_rows
        return CheckResult(sum(row_group_sizes))

    def expected_rows(self) -> int:
        return self.size // PARQUET_BYTES_PER_ROW


class Hub:
    """A client for one commit of Criteo's repository on the Hub.

    Creating it resolves the revision, "main" by default, to a commit. All files therefore come from
    that commit, even if the branch moves during the download.
    """

    def __init__(self, revision: str | None) -> None:
        endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
        self._api = hf.HfApi(endpoint, library_name="clickmill", library_version=__version__)
        self._headers = build_hf_headers(library_name="clickmill", library_version=__version__)
        self.url = HubUrl(f"{self._api.endpoint}/datasets/{REPOSITORY}")
        self.revision = revision or "main"
        info = self._call_api(lambda: self._api.dataset_info(REPOSITORY, revision=self.revision))
        self.revision = str(info.sha)

    def list_day_files(self, day: int) -> list[HubFile]:
        """Returns the day's Parquet files in name order, or raises a DataError if it has none."""
        folder = f"data/{hub_folder(day)}"

        def list_folder() -> list[hf.RepoFile]:
            entries = self._api.list_repo_tree(
                REPOSITORY, folder, repo_type="dataset", revision=self.revision
            )
            return [entry for entry in entries if isinstance(entry, hf.RepoFile)]

        entries = sorted(self._call_api(list_folder), key=lambda entry: entry.path)
        files = [
            self._hub_file(day, entry)
            for entry in entries
            if is_part_file(PurePosixPath(entry.path))
        ]
        if not files:
            raise DataError(
                f"{self.url} has no part files in {folder}.\nName a mirror with --source."
            )
        return files

    def _hub_file(self, day: int, entry: hf.RepoFile) -> HubFile:
        address = hf.hf_hub_url(
            REPOSITORY,
            entry.path,
            endpoint=self._api.endpoint,
            repo_type="dataset",
            revision=self.revision,
        )
        sha256 = entry.lfs.sha256 if entry.lfs else None
        return HubFile(
            url=HubUrl(address, UrlStatus.from_tag(entry.size, entry.blob_id), self._headers),
            name=f"{hub_folder(day)}/{PurePosixPath(entry.path).name}",
            size=entry.size,
            version=sha256 or entry.blob_id,
            sha256=sha256,
        )

    def _call_api(self, call: Callable[[], T]) -> T:
        return Retries(self.url).call(lambda: self._call_api_once(call))

    def _call_api_once(self, call: Callable[[], T]) -> T:
        """Makes one attempt, and turns the library's errors into a TransientError or DataError."""
        try:
            with self._guard_requests():
                return call()
        except hf.errors.RevisionNotFoundError:
            raise DataError(
                f"{self.url} has no revision {self.revision}.\nUse --revision main."
            ) from None
        except hf.errors.HfHubHTTPError as error:
            HubUrl(str(error.response.url)).check_response(error.response)
            raise TransientError(self.url.redact_error(error)) from None
        except httpx2.RequestError as error:
            raise TransientError(self.url.redact_error(error)) from None
        except (ValueError, KeyError, TypeError, OSError, httpx2.InvalidURL) as error:
            raise DataError(
                f"{self.url} did not return a list of files ({self.url.redact_error(error)}). It "
                "may have answered with a web page.\nCheck HF_ENDPOINT and any proxy, or name a "
                "mirror with --source."
            ) from None

    @contextmanager
    def _guard_requests(self) -> Iterator[None]:
        """Gives this thread's requests a timeout, and keeps the token from going to other hosts.

        Otherwise, the library would wait forever, and would send the token to any host that a
        paginated listing links to.
        """
        hooks = hf.get_session().event_hooks["request"]
        thread_id = threading.get_ident()

        def guard(request: httpx2.Request) -> None:
            if threading.get_ident() == thread_id:
                request.extensions["timeout"] = httpx2.Timeout(TIMEOUT_SECONDS).as_dict()
                if request.url.netloc != httpx2.URL(self.url.address).netloc:
                    request.headers.pop("Authorization", None)

        hooks.append(guard)
        try:
            yield
        finally:
            hooks.remove(guard)
