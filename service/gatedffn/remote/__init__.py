"""Running a transformers model's FFNs and experts on one server or several."""

from gatedffn.errors import OffloadError
from gatedffn.remote.loaded import offload
from gatedffn.remote.modules import RemoteExperts, RemoteFFN
from gatedffn.remote.pretrained import from_pretrained

__all__ = ["OffloadError", "RemoteExperts", "RemoteFFN", "from_pretrained", "offload"]
