"""Telling what a body is, when it is not what it should be."""

import re

SAFETENSORS = "send the tensors as safetensors, as gatedffn.client does"
HINTS = {
    rb"\x93NUMPY": f"it is a .npy file; {SAFETENSORS}",
    rb"PK\x03\x04|\x80[\x02-\x05][\x8a\x95c}]": f"it is a .npz file or a pickle, as torch.save writes; {SAFETENSORS}",
    rb"--.*\r?\n(?i:content-)": "it is a multipart form; send the file itself, in curl with --data-binary @FILE",
    rb"\x1f\x8b\x08": "it is compressed; send Content-Encoding: gzip",
    rb"""'?\{\s*(\w+\s*:|\\)|'\{""": (
        "its quotes are missing or extra, as a Windows shell leaves them; put the JSON in a file, and send -d @FILE"
    ),
    rb"\w+=": 'it is a form; send a JSON object such as {"x": [1, 2]}',
    rb"(?s:.{5})\0\0\0\{": "for safetensors send Content-Type: application/x-safetensors",
    rb'(\xef\xbb\xbf)?\s*\{\s*"': "if it is JSON, send Content-Type: application/json",
}
PREFIX_BYTES = 256


def identify(body: bytes | bytearray | memoryview, expected: str) -> str | None:
    """What to do about a body that begins like this, unless it begins as the `expected` media type does."""
    prefix = bytes(body[:PREFIX_BYTES])
    return next((hint for start, hint in HINTS.items() if re.match(start, prefix) and expected not in hint), None)
