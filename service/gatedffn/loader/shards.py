"""A checkpoint's tensors as they are stored, in one file or in shards."""

import re
from collections.abc import Sequence

from torch import Tensor

from gatedffn.errors import SetupError, quote
from gatedffn.loader.config import Config
from gatedffn.loader.folders import Folder
from gatedffn.loader.tensor_file import CONVERT, Entry

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD = re.compile(r"-\d+-of-(?!0*1\.)\d+\.safetensors$")
# What save_pretrained writes, with the variant, if any, as the group that matches.
SAVE = re.compile(r"model(?:\.([\w.]+))?\.safetensors|model\.safetensors\.index(?:\.([\w.-]+))?\.json")
PICKLES = (".bin", ".pt", ".pth", ".ckpt")


class Shards:
    def __init__(self, folder: Folder, config: Config, filename: str | None) -> None:
        """`filename` is a file of weights or an index. Without it, the folder must hold just one save."""
        self.folder = folder
        filename = filename or config.get("transformers_weights", "") or _find_save(folder)
        if filename not in folder.names:
            raise SetupError(f"{folder.label} has no {quote(filename)}")
        if SHARD.search(filename):
            raise SetupError(
                f"{folder.source(filename)} is one shard, and a module may be split over two; give the folder or "
                "the shards' index, and choose modules with --only"
            )
        self.files = _tensor_files(folder, filename)  # by the tensor's name
        self._strays: dict[str, list[str]] = {}  # by shard: its tensors that the index does not place in it

    def entry(self, name: str) -> Entry:
        filename = self.files[name]
        if filename not in self.folder.names:
            advice = "; copy or download it" if self.folder.revision is None else self.folder.location_hint()
            raise SetupError(f"{self.folder.label} is missing the shard {quote(filename)}{advice}")
        entries = self.folder.entries(filename)
        if filename not in self._strays:
            self._strays[filename] = [each for each in entries if self.files.get(each) != filename]
        # transformers loads whatever a shard holds, so a stray tensor of any layer's FFN would count.
        block = _without_numbers(name.rsplit(".", 2)[0])
        misplaced = [each for each in self._strays[filename] if _without_numbers(each).startswith(block)]
        if misplaced or name not in entries:
            raise SetupError(
                f"{self.folder.label}: the index and {quote(filename)} disagree on "
                f"{quote(misplaced[0] if misplaced else name, 200)}; copy or download both again"
            )
        return entries[name]

    def meta(self, name: str, indices: Sequence[int] | None = None) -> Tensor:
        return self.entry(name).meta(name, indices)

    def read(self, name: str, indices: Sequence[int] | None = None) -> Tensor:
        self.entry(name)
        return self.folder.read(self.files[name], name, indices)


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _tensor_files(folder: Folder, filename: str) -> dict[str, str]:
    if not filename.endswith(".json"):
        return dict.fromkeys(folder.entries(filename), filename)
    index = Config.read(folder.fetch(filename), f"{filename} of {folder.label}").section("weight_map")
    if not index.values:
        raise SetupError(f"{folder.source(filename)} has no weight_map, so it is not an index of shards")
    return {tensor: index.get(tensor, "") for tensor in index.values}


def _find_save(folder: Folder) -> str:
    """A variant such as fp16 is taken only if there is no plain save."""
    matches = [match for name in sorted(folder.names) if (match := SAVE.fullmatch(name))]
    saves = [match[0] for match in matches if match.lastindex is None] or [match[0] for match in matches]
    if len(saves) > 1:  # a save in one file leaves the index of an earlier one behind, without its shards
        saves = [name for name in saves if _is_whole(folder, name, others=saves)] or saves
    if len(saves) > 1:
        raise SetupError(
            f"{folder.label} holds {len(saves)} saves, and nothing says which is meant; delete the others, or give "
            + " or ".join(map(folder.source, saves))
        )
    if not saves:
        raise SetupError(_no_weights(folder) + folder.location_hint())
    return saves[0]


def _is_whole(folder: Folder, filename: str, others: list[str]) -> bool:
    """Whether a save has all of its files, and is more than an index of another."""
    return not filename.endswith(".json") or set(_tensor_files(folder, filename).values()) <= folder.names - {*others}


def _no_weights(folder: Folder) -> str:
    names = sorted(folder.names)
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    others = indexes or [name for name in names if name.endswith(".safetensors")]
    pickles = [name for name in names if name.endswith(PICKLES) and name != "training_args.bin"]
    if any(map(SHARD.search, others)):
        return f"{folder.label} has shards but no {INDEX}; copy or download that too"
    if others:
        return f"{folder.label} has no {SINGLE}; to serve {quote(others[0])}, give {folder.source(others[0])}"
    if pickles:
        return f"{folder.label} has only pickled weights, {quote(pickles[0])}, and pickles are never loaded; {CONVERT}"
    return f"{folder.label} has neither {SINGLE} nor {INDEX}"
