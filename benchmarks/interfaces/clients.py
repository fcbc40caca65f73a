"""The server as Python sees it: through the client, and under a transformers model."""

import copy
from functools import partial
from typing import Any

import httpx
import numpy as np
import safetensors.numpy
import torch
import tritonclient.http
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import wrk
from benchmarks.interfaces import FEW_ROWS, LAYER, MANY_ROWS, MODEL
from benchmarks.layers import Layer
from benchmarks.processes import gatedffn
from benchmarks.timing import microseconds, race, table
from gatedffn.client import Client
from gatedffn.codecs import Array, binary
from gatedffn.remote import offload

PROMPT = "The feed-forward block of a transformer works like this: "
NEW_TOKENS, PROMPT_TOKENS = 16, 300


def python_client() -> str:
    layer, lines = Layer.seeded(LAYER), []
    with (
        layer.served() as server,
        Client(server.url) as client,
        httpx.Client(base_url=server.url, trust_env=False) as http,
        tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.port}") as triton,
    ):
        for rows in (FEW_ROWS, MANY_ROWS):
            x = layer.rows(rows)
            calls = {
                "Client": partial(client.ffn, x.numpy()),
                "httpx": partial(_by_httpx, http, x.numpy()),
                "tritonclient": partial(_by_triton, triton, x.numpy()),
            }
            for name, call in calls.items():
                wrk.check_answer(name, torch.tensor(call()), layer.exact(x)[0])
            ours, *peers = race(calls, seconds=0.6).values()
            lines.append((rows, *map(microseconds, (ours, *peers)), *(f"{each / ours:.2f}×" for each in peers)))
    header = ("rows", "`Client`, µs", "httpx, µs", "tritonclient, µs", "speed ÷ httpx", "speed ÷ tritonclient")
    return f"### The Python client\n\n{table(header, lines)}"


@torch.no_grad()
def offloaded_model() -> str:
    prompt, lines = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt").input_ids, []
    long_prompt = prompt.repeat(1, PROMPT_TOKENS)[:, :PROMPT_TOKENS]
    with gatedffn(MODEL) as server, Client(server.url) as client:
        for dtype in ("float32", "bfloat16"):
            local = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
            remote = offload(copy.deepcopy(local), client)
            # In bfloat16, rounding alone can change a token.
            if dtype == "float32" and not _generate(remote, prompt).equal(_generate(local, prompt)):
                raise RuntimeError("the offloaded model generates other tokens")
            for task, tokens, work in (
                (f"generate {NEW_TOKENS} tokens", NEW_TOKENS, partial(_generate, ids=prompt)),
                (f"read {PROMPT_TOKENS} tokens", PROMPT_TOKENS, lambda model: model(long_prompt, logits_to_keep=1)),
            ):
                ours, peer = race({"remote": partial(work, remote), "local": partial(work, local)}).values()
                lines.append((task, dtype, f"{tokens / ours:,.0f}", f"{tokens / peer:,.0f}", f"{peer / ours:.2f}×"))
    header = ("task", "dtype", "offloaded, tokens/s", "local transformers, tokens/s", "ratio")
    return f"### SmolLM2 under `offload`\n\n{table(header, lines)}"


def _by_httpx(http: httpx.Client, x: Array) -> Array:
    answer = http.post("/ffn", content=safetensors.numpy.save({"x": x}), headers={"content-type": binary.MEDIA_TYPE})
    return safetensors.numpy.load(answer.raise_for_status().content)["y"]


def _by_triton(triton: tritonclient.http.InferenceServerClient, x: Array) -> Array:
    given = tritonclient.http.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
    return np.asarray(triton.infer("layer", [given]).as_numpy("y"))


def _generate(model: Any, ids: Tensor) -> Any:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
