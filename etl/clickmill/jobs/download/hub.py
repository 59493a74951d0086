"""Criteo's Parquet parts on the Hugging Face Hub.

huggingface_hub lists them, and gives their addresses, headers and connections. The bytes go through
our own transfer, because `hf_hub_download` starts a file anew in each run and checks no SHA-256.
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
from clickmill.jobs.download.transfer import Checked, Wanted
from clickmill.sources.discovery.names import hub_folder, is_part
from clickmill.sources.readers.parquet import describe_parquet
from clickmill.storage.files import Report
from clickmill.storage.remote.http import TIMEOUT_SECONDS, HttpUrl
from clickmill.storage.remote.retries import Retries, TransientError
from clickmill.storage.remote.urls import Status

REPOSITORY = "criteo/CriteoClickLogs"

Answer = TypeVar("Answer")

# Its warnings quote addresses as they are, and each failure that matters is reported here.
logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)


@dataclass(frozen=True, repr=False)
class HubUrl(HttpUrl):
    hub_headers: dict[str, str] = field(default_factory=dict, compare=False)
    """With the token."""

    def client(self) -> httpx2.Client:
        return hf.get_session()

    def headers(self) -> dict[str, str]:
        return self.hub_headers


@dataclass(frozen=True)
class HubPart(Wanted):
    sha256: str | None

    def check(self, path: Path, report: Report) -> Checked:
        if self.sha256:
            self.check_digest(path, "sha256", self.sha256)
        if path.stat().st_size != self.size:
            raise DataError(f"{path} does not have the size that the Hub lists.\nTry again later.")
        return Checked(sum(describe_parquet(path, CRITEO)[1]))

    def expected_rows(self) -> int:
        return self.size // PARQUET_BYTES_PER_ROW


class Hub:
    def __init__(self, revision: str | None) -> None:
        """A branch is resolved once, so that all parts come from one commit."""
        endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
        library = {"library_name": "clickmill", "library_version": __version__}
        self._api = hf.HfApi(endpoint, **library)  # type: ignore[arg-type]
        self._headers = build_hf_headers(**library)  # type: ignore[arg-type]
        self.url = HubUrl(f"{self._api.endpoint}/datasets/{REPOSITORY}")
        self.revision = revision or "main"
        info = self._ask(lambda: self._api.dataset_info(REPOSITORY, revision=self.revision))
        self.revision = str(info.sha)

    def parts(self, day: int) -> list[HubPart]:
        where = {"repo_type": "dataset", "revision": self.revision}
        folder = f"data/{hub_folder(day)}"
        entries = self._ask(lambda: list(self._api.list_repo_tree(REPOSITORY, folder, **where)))  # type: ignore[arg-type]
        parts = []
        for entry in sorted(entries, key=lambda each: each.path):
            path = PurePosixPath(entry.path)
            if isinstance(entry, hf.RepoFile) and is_part(path):
                address = hf.hf_hub_url(
                    REPOSITORY, entry.path, endpoint=self._api.endpoint, **where
                )
                url = HubUrl(address, Status.tagged(entry.size, entry.blob_id), self._headers)
                sha256 = entry.lfs.sha256 if entry.lfs else None
                name = f"{hub_folder(day)}/{path.name}"
                parts.append(HubPart(url, name, entry.size, sha256 or entry.blob_id, sha256))
        if not parts:
            raise DataError(f"{self.url} has no parts in {folder}.\nName a mirror with --source.")
        return parts

    def _ask(self, question: Callable[[], Answer]) -> Answer:
        return Retries(self.url).ask(lambda: self._explained(question))

    @contextmanager
    def _guarding_requests(self) -> Iterator[None]:
        """The client would send the token to any host that a page links to, and wait for ever."""
        hooks, thread = hf.get_session().event_hooks["request"], threading.get_ident()

        def guard(request: httpx2.Request) -> None:
            if threading.get_ident() == thread:
                request.extensions["timeout"] = httpx2.Timeout(TIMEOUT_SECONDS).as_dict()
                if request.url.netloc != httpx2.URL(self.url.address).netloc:
                    request.headers.pop("Authorization", None)

        hooks.append(guard)
        try:
            yield
        finally:
            hooks.remove(guard)

    def _explained(self, question: Callable[[], Answer]) -> Answer:
        try:
            with self._guarding_requests():
                return question()
        except hf.errors.RevisionNotFoundError:
            raise DataError(
                f"{self.url} has no revision {self.revision}.\nTake --revision main."
            ) from None
        except hf.errors.HfHubHTTPError as error:
            HubUrl(str(error.response.url)).check(error.response)
            raise TransientError(self.url.scrubbed(error)) from None
        except httpx2.RequestError as error:
            raise TransientError(self.url.scrubbed(error)) from None
        except (ValueError, KeyError, TypeError, OSError, httpx2.InvalidURL) as error:
            raise DataError(
                f"{self.url} gave no list of files ({self.url.scrubbed(error)}). It may have "
                "answered with a web page.\nCheck HF_ENDPOINT and any proxy, or name a mirror with "
                "--source."
            ) from None
