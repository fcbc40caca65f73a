"""Which of a checkpoint's files holds each tensor."""

import re

from gatedffn.errors import SetupError, quote
from gatedffn.loader.config import Config
from gatedffn.loader.folders import Folder
from gatedffn.loader.tensor_file import CONVERT

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt")


def find_tensors(folder: Folder, config: Config, filename: str | None) -> dict[str, str]:
    """The name of each tensor's file. Unless `filename` is given, transformers' own order of search applies."""
    if filename is None:
        filename = config.get("transformers_weights", SINGLE if SINGLE in folder.names else INDEX)
        if filename not in folder.names:
            raise SetupError(_no_weights(folder))
    elif re.search(r"-\d+-of-(?!0*1\.)\d+\.safetensors$", filename):
        raise SetupError(
            f"{folder.path / filename} is one shard, and a block may be split over two; give the folder, "
            "and choose blocks with --only"
        )
    if not filename.endswith(".json"):
        return dict.fromkeys(folder.entries(filename), filename)
    index = Config.read(folder.fetch(filename), f"{filename} of {folder.label}").section("weight_map")
    return {tensor: index.get(tensor, "") for tensor in index.values}


def _no_weights(folder: Folder) -> str:
    others = sorted(name for name in folder.names if name.endswith(".safetensors"))
    pickles = sorted(name for name in folder.names if name.endswith(PICKLES) and name != "training_args.bin")
    if any("-of-" in name for name in others):
        return f"{folder.label} has shards but no {INDEX}; copy or download that too"
    if others:
        return f"{folder.label} has no {SINGLE}; to serve {quote(others[0])}, give the path of that file"
    if pickles:
        return f"{folder.label} has only pickled weights, {quote(pickles[0])}, and pickles are never loaded; {CONVERT}"
    return f"{folder.label} has neither {SINGLE} nor {INDEX}"
