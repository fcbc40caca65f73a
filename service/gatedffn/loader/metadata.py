"""The metadata of a safetensors file or body, which may hold other programs' keys beside ours."""

import re
from collections.abc import Collection, Mapping

from gatedffn.errors import InvalidError, quote

FORMAT_VERSION = "1"  # of module files
MODULE_KEYS = ("activation", "alpha", "beta", "limit", "clamp", "up_offset", "format_version")

# Settings by which other runtimes change an FFN's maths while its tensors stay the same.
ALTERING_KEYS = re.compile(r"swiglu_(limit|alpha|beta|clamp)|activation_sparsity|mlp_multiplier")
SYNONYMS = {"alfa": "alpha", "negative_slope": "alpha"}


def check_keys(metadata: Mapping[str, str], known: Collection[str]) -> None:
    """Refuse a key that was meant to change the result, but is not `known`. Others, such as `format=pt`, pass."""
    for key in metadata:
        if key in known:
            continue
        plain = key.strip().lower().replace("-", "_")
        if ALTERING_KEYS.search(plain):
            raise InvalidError(
                f"the metadata sets {quote(key)}, another runtime's clamp or scale inside the FFN; "
                "say what it means with limit, clamp, up_offset and beta, if they can"
            )
        plain = SYNONYMS.get(plain, plain)
        for name in known:
            if name not in metadata and (plain == name or _is_typo(plain, name)):
                raise InvalidError(f"the metadata has {quote(key)}, which is not an option; did you mean {name}?")


def _is_typo(key: str, name: str) -> bool:
    """One letter added, dropped, changed or swapped. `eta`, `betas` and `beta1` are words of their own."""
    if key[:1] != name[0] or abs(len(key) - len(name)) > 1 or re.fullmatch(rf"{name}[s\d]", key):
        return False
    while key and key[0] == name[:1]:
        key, name = key[1:], name[1:]
    return key[1:] in (name, name[1:]) or key == name[1:] or key == name[1::-1] + name[2:]
