"""Where a checkpoint's files are: in a folder, or in a repository on the hub."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gatedffn.codecs.binary import Entry
from gatedffn.errors import SetupError
from gatedffn.loader.tensor_file import TensorFile

CONFIG = "config.json"
HUB_TIMEOUT = 10  # seconds, for the hub to list a repository or send a header


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.label = str(path)  # for messages
        try:
            self.names = {each.name for each in path.iterdir() if each.exists()}
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from None
        self._opened: dict[str, TensorFile] = {}

    def fetch(self, name: str) -> Path:
        return self.path / name

    def open(self, name: str) -> TensorFile:
        if name not in self._opened:
            self._opened[name] = TensorFile.open(self.fetch(name))
        return self._opened[name]

    def entries(self, name: str) -> Mapping[str, Entry]:
        return self.open(name).entries


class HubFolder(Folder):
    """One commit of a repository: its snapshot in the hub's cache, which gains each file as it is needed.

    huggingface_hub is imported where it is used, so that other sources do not wait for it.
    """

    def __init__(self, repo: str, revision: str | None) -> None:
        import huggingface_hub as hub

        self.repo = repo
        self.label = label = f"{repo}@{revision}" if revision else repo
        with self._explained():
            try:
                files = hub.model_info(repo, revision=revision, timeout=HUB_TIMEOUT).siblings or []
            except Exception:  # offline or refused: what the cache holds will do
                config = hub.try_to_load_from_cache(repo, CONFIG, revision=revision)
                if not isinstance(config, str):
                    raise
                files, label = [], f"the cached copy of {label} (the hub is out of reach)"
            else:
                if not any(each.rfilename == CONFIG for each in files):
                    raise SetupError(f"{label} has no {CONFIG} on the hub, so it is not a transformers checkpoint")
                config = hub.hf_hub_download(repo, CONFIG, revision=revision)
        super().__init__(Path(config).parent)
        self.label, self.commit = label, self.path.name
        self.names.update(each.rfilename for each in files)
        self._headers: dict[str, dict[str, Entry]] = {}

    def fetch(self, name: str) -> Path:
        import huggingface_hub as hub

        with self._explained():  # by commit, so a cached file costs no request and all files are of one version
            return Path(hub.hf_hub_download(self.repo, name, revision=self.commit))

    def entries(self, name: str) -> Mapping[str, Entry]:
        """Of a file that is not in the cache, only the header is downloaded."""
        import huggingface_hub as hub

        if (self.path / name).exists():
            return super().entries(name)
        if name not in self._headers:
            with self._explained():
                tensors = hub.parse_safetensors_file_metadata(self.repo, name, revision=self.commit).tensors
            self._headers[name] = {key: Entry(t.dtype, tuple(t.shape), t.data_offsets) for key, t in tensors.items()}
        return self._headers[name]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except SetupError:
            raise
        except errors.GatedRepoError:
            raise SetupError(f"{self.label} is gated: accept its terms on the hub, then set HF_TOKEN") from None
        except errors.RevisionNotFoundError:
            raise SetupError(f"{self.label}: the hub has no such branch, tag or commit of that model") from None
        except errors.RepositoryNotFoundError:
            raise SetupError(
                f"{self.label}: there is no such file or folder here, and no such model on the hub; "
                "check the spelling, or set HF_TOKEN if the model is private"
            ) from None
        except Exception as error:  # the HTTP library behind huggingface_hub, and so its errors, vary by version
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise SetupError(
                f"{self.label}: there is no such file or folder here, and fetching it from the hub failed: {reason}"
            ) from None
