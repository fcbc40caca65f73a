"""The folder that holds a checkpoint's files."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from gatedffn.errors import SetupError
from gatedffn.loader.stamps import wait_until_settled
from gatedffn.loader.tensor_file import Entry, TensorFile

CONFIG = "config.json"
INDEX_FILE = re.compile(r".*\.index(\..+)?\.json")
CHECKPOINT_FILE = re.compile(rf".*\.safetensors|.*config\.json|{INDEX_FILE.pattern}")


class Folder:
    revision: str | None = None  # a commit of the hub

    def __init__(self, path: Path) -> None:
        self.path = path
        self.label = str(path)  # for messages
        self.names = file_names(path)
        self._opened: dict[str, TensorFile] = {}

    @classmethod
    def settled(cls, path: Path) -> "Folder":
        """Waits for all of the checkpoint's files at once, so that shards of two saves are never mixed."""
        while wait_until_settled([path / name for name in file_names(path) if CHECKPOINT_FILE.fullmatch(name)]):
            pass  # more files may have come meanwhile
        return cls(path)

    def source(self, name: str) -> str:
        """The SOURCE that names a file or subfolder."""
        return str(self.path / name)

    def location_hint(self) -> str:
        """The end of a message about missing files: where else the model may be, if anywhere."""
        if {Path(name).suffix for name in self.names} & {".gguf", ".safetensors"} == {".gguf"}:
            return "; it holds GGUF files, so give the safetensors checkpoint that they were made from"
        subfolders = " or ".join(map(self.source, self._subfolders_with_models()[:8]))
        return subfolders and f"; give the subfolder that holds the model: {subfolders}"

    def fetch(self, name: str) -> Path:
        return self.path / name

    def entries(self, name: str) -> Mapping[str, Entry]:
        return self._open(name).entries

    def read(self, name: str, tensor: str, indices: Sequence[int] | None) -> Tensor:
        return self._open(name).read(tensor, indices)

    def _subfolders_with_models(self) -> list[str]:
        configs = [*self.path.glob(f"*/{CONFIG}"), *self.path.glob(f"*/*/{CONFIG}")]
        return sorted(str(each.parent.relative_to(self.path)) for each in configs)

    def _open(self, name: str) -> TensorFile:
        if name not in self._opened:
            self._opened[name] = TensorFile.open(self.fetch(name))
        return self._opened[name]


def file_names(folder: Path) -> set[str]:
    try:
        return {each.name for each in folder.iterdir() if os.path.exists(each)}  # noqa: PTH110 - Path.exists may raise
    except OSError as error:
        raise SetupError(f"cannot read {folder}: {error.strerror}") from None
