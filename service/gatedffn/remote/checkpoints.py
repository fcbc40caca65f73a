"""The files of a checkpoint, found as transformers finds them."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from gatedffn.errors import SetupError, quote
from gatedffn.loader.config import Config
from gatedffn.loader.folders import CONFIG, Folder
from gatedffn.loader.quantized.methods import QUANTIZATION_FILES
from gatedffn.loader.tensors import Tensors

ADAPTER, GENERATION_CONFIG = "adapter_config.json", "generation_config.json"
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")


class Checkpoint(NamedTuple):
    folder: Path
    tensors: Tensors


def open_checkpoint(source: str, subfolder: str = "", variant: str | None = None, **hub_options: Any) -> Checkpoint:
    """`source` is a folder, or a model's id on the hub."""
    infix = f".{variant}" if variant else ""
    saves = f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"
    path = Path(source, subfolder) if os.path.lexists(source) else _download(source, subfolder, saves, hub_options)
    folder = Folder.settled(path)
    if ADAPTER in folder.names:
        raise SetupError(f"{source} holds a PEFT adapter; give its base model, and then call load_adapter")
    filename = next((name for name in saves if name in folder.names), saves[0]) if variant else None
    return Checkpoint(path, Tensors(folder, Config.read(path / CONFIG, f"{CONFIG} of {source}"), filename))


def _download(repo: str, subfolder: str, saves: tuple[str, str], options: dict[str, Any]) -> Path:
    """One commit's config and weights. A repository may hold other copies of the weights, which are left there."""
    from huggingface_hub import errors, snapshot_download

    def fetch(names: list[str], **pinned: Any) -> Path:
        patterns = [f"{subfolder.strip('/')}/{name}".lstrip("/") for name in names]
        return Path(snapshot_download(repo, allow_patterns=patterns, **options | pinned))

    try:
        snapshot = fetch([CONFIG, GENERATION_CONFIG, ADAPTER, *QUANTIZATION_FILES, *saves])
    except errors.HFValidationError:
        raise SetupError(f"there is no such folder as {quote(repo, 200)}, and it is not a model's id") from None
    if (index := snapshot / subfolder / saves[1]).exists():
        fetch(sorted(set(json.loads(index.read_bytes())["weight_map"].values())), revision=snapshot.name)
    return snapshot / subfolder
