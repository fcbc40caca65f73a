"""A checkpoint on the Hugging Face hub: which commit is meant, and its files."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from torch import Tensor

from gatedffn.errors import SetupError, quote
from gatedffn.loader.folders import CONFIG, Folder
from gatedffn.loader.tensor_file import Entry

log = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT_SECONDS = 10  # for the hub to list a repository or send a header
RETRY_SECONDS = 30.0
FIRST_PAUSE_SECONDS = 0.5
COMMIT = re.compile(r"[0-9a-f]{40}")


class HubFolder(Folder):
    """A folder of one commit: its snapshot in the hub's cache, which gains each file as it is needed."""

    revision: str

    def __init__(self, repo: str, subfolder: str, asked: str | None) -> None:
        """`asked` is a branch, a tag or a commit."""
        self.repo, self.subfolder, self.asked = repo, PurePosixPath(subfolder), asked
        self.label = self.source("")
        self._cache = Path(constants.HF_HUB_CACHE).expanduser() / repo_folder_name(repo_id=repo, repo_type="model")
        self._ref = self._cache / "refs" / (asked or "main")
        self._opened, self._is_from_cache = {}, False
        self._headers: dict[str, dict[str, Entry]] = {}  # of the files that are needed, and were not in the cache
        with self._explained():
            self.revision, files = self._resolve()
        self._ref_is_stale = self.revision != self._cached_commit()
        self.path = self._cache / "snapshots" / self.revision / self.subfolder
        inside = (path for path in map(PurePosixPath, files) if path.is_relative_to(self.subfolder))
        self._files = [path.relative_to(self.subfolder) for path in inside]
        self.names = {path.parts[0] for path in self._files if path.parts}
        if subfolder and not self.names:
            raise SetupError(f"{repo} has no folder {quote(subfolder)} at commit {self.revision}")
        log.info("%s is commit %s", self.label, self.revision)

    def source(self, name: str) -> str:
        return str(self.repo / self.subfolder / name) + (f"@{self.asked}" if self.asked else "")

    def location_hint(self) -> str:
        """Another program that asks for the config moves the cache's ref, though it may download no weights."""
        others = sorted(each.name for each in self._cache.glob("snapshots/*") if each.name != self.revision)
        if self._is_from_cache and others:
            return f"; the cache also holds {' and '.join(map(self._pinned, others[:8]))}"
        return super().location_hint()

    def fetch(self, name: str) -> Path:
        """By commit, so that all files are of one version, and the cache's idea of the branch does not move."""
        filename = str(self.subfolder / name)

        def download() -> str:
            # This fails at once on a 429, while hf_hub_download would sleep for as long as the hub asks.
            hub.get_hf_file_metadata(hub.hf_hub_url(self.repo, filename, revision=self.revision))
            return hub.hf_hub_download(self.repo, filename, revision=self.revision)

        if not (self.path / name).exists():
            with self._explained():
                self._retry(download)
        return self.path / name

    def entries(self, name: str) -> Mapping[str, Entry]:
        """Of a file that is not in the cache, only the header is downloaded."""
        if name in self._headers:
            return self._headers[name]
        if name in self._opened or (self.path / name).exists():
            return super().entries(name)
        filename = str(self.subfolder / name)
        with self._explained():
            header = self._retry(
                lambda: hub.parse_safetensors_file_metadata(self.repo, filename, revision=self.revision)
            )
        self._headers[name] = {key: Entry(each.dtype, tuple(each.shape)) for key, each in header.tensors.items()}
        return self._headers[name]

    def read(self, name: str, tensor: str, indices: Sequence[int] | None) -> Tensor:
        data = super().read(name, tensor, indices)
        # Another process may download the rest, as each engine loads only its own modules.
        if self._ref_is_stale and all((self.path / each).exists() for each in self._headers):
            self._move_ref()
        return data

    def _subfolders_with_models(self) -> list[str]:
        return sorted(str(path.parent) for path in self._files if path.name == CONFIG and len(path.parts) > 1)

    def _pinned(self, commit: str) -> str:
        return f"{self.repo / self.subfolder}@{commit}"

    def _resolve(self) -> tuple[str, list[str]]:
        """The commit, and the paths of its files."""

        def request() -> tuple[str, list[str]]:
            info = hub.model_info(self.repo, revision=self.asked, timeout=TIMEOUT_SECONDS)
            if not COMMIT.fullmatch(commit := info.sha or ""):
                raise ValueError("its response names no commit")
            return commit, [each.rfilename for each in info.siblings or ()]

        cached = self._cached_commit()
        pinned = cached is not None and cached == self.asked  # so the cache cannot be out of date
        try:
            return request() if pinned else self._retry(request)
        except Exception as error:
            if cached is None or not (pinned or _is_unreachable(error)):
                raise
            if not pinned and not isinstance(error, errors.OfflineModeIsEnabled):
                log.warning(
                    "the hub cannot be reached (%s), so %s comes from the cache, and may be out of date",
                    _reason(error),
                    self.label,
                )
        self.label, self._is_from_cache = f"the cached copy of {self.label}", True
        snapshot = self._cache / "snapshots" / cached
        return cached, [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]

    def _cached_commit(self) -> str | None:
        """What the revision meant when it was last loaded, if that snapshot is still there."""
        commit = self.asked or ""
        if not COMMIT.fullmatch(commit) and self._ref.is_file():
            commit = self._ref.read_text().strip()
        return commit if COMMIT.fullmatch(commit) and (self._cache / "snapshots" / commit).is_dir() else None

    def _move_ref(self) -> None:
        """An offline start follows the ref, so it moves only once every file that is needed has arrived."""
        self._ref_is_stale = False
        if self.asked != self.revision:
            with suppress(OSError):  # the cache may be read-only
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                draft = self._cache / f"ref-{secrets.token_hex(8)}"
                draft.write_text(self.revision)
                draft.replace(self._ref)

    def _retry(self, request: Callable[[], T]) -> T:
        deadline, pause = time.monotonic() + RETRY_SECONDS, FIRST_PAUSE_SECONDS
        while True:
            try:
                return request()
            except Exception as error:
                wait = max(pause, _retry_after(error))
                if not _is_transient(error) or time.monotonic() + wait > deadline:
                    raise
                log.warning("%s: %s; trying again in %g s", self.label, _reason(error), wait)
            time.sleep(wait)
            pause = min(2 * pause, 4)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise SetupError(f"{self.label}{_explanation(error)}{self._cache_hint(error)}") from None

    def _cache_hint(self, error: Exception) -> str:
        if commit := self._cached_commit():
            return f"; to serve the cached copy, set HF_HUB_OFFLINE=1, or name its commit, as in {self._pinned(commit)}"
        return "; the cache has no copy for HF_HUB_OFFLINE=1 or @commit to serve" if _is_transient(error) else ""


def _explanation(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return " is gated: accept its terms on the hub, then set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return ": the hub has no such branch, tag or commit of that model"
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            ": there is no such file or folder here, and no such model on the hub; "
            "check the spelling, or set HF_TOKEN if the model is private"
        )
    if _status(error) == 401:
        return ": the hub responded with 401, so check HF_TOKEN"
    return f": there is no such file or folder here, and fetching it from the hub failed: {_reason(error)}"


def _reason(error: Exception) -> str:
    if status := _status(error):
        return f"the hub responded with {status}"
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _status(error: BaseException | None) -> int:
    """The HTTP status behind an error, or 0."""
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code
    return _status(error.__cause__) if error else 0


def _retry_after(error: Exception) -> int:
    seconds = error.response.headers.get("retry-after", "") if isinstance(error, errors.HfHubHTTPError) else ""
    return int(seconds) if seconds.isdecimal() else 0


def _is_a(error: Exception, *names: str) -> bool:
    """By name, since the HTTP library behind huggingface_hub varies with its version."""
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _is_unreachable(error: Exception) -> bool:
    return _is_a(error, "TransportError", "OfflineModeIsEnabled")


def _is_transient(error: Exception) -> bool:
    """The hub is busy or broken, or a connection to it was made and then lost."""
    lost = _is_a(error, "ReadError", "ReadTimeout", "RemoteProtocolError")
    return lost or _status(error) in (408, 429) or _status(error) >= 500
