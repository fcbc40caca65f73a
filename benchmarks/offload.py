"""A model whose FFNs are on a server, beside the same model in transformers alone, on the same cores.

    python -m benchmarks.offload [MODEL ...] [--dtype bfloat16]

Each contender has its own process and its default settings, and they take turns.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.processes import gatedffn, status_bytes
from benchmarks.timing import table

MODELS = ("ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")
TEXT = Path(argparse.__file__).read_text()[:4000]  # any varied text: repeating a sentence would reach few experts
TOKENS = {"generate": 16, "read": 300}
ROUNDS = {"generate": 3, "read": 1}  # of which the median is shown
PROMPT_TOKENS = 4  # before generating
SETTLE_SECONDS = 0.05  # for the last contender's idle threads to stop spinning


def compare(name: str, dtype: str) -> list[tuple[str, ...]]:
    with contender(name, dtype, None) as local, gatedffn(name) as server, contender(name, dtype, server.url) as remote:
        sides, label = (remote, local), (name.partition("/")[2], dtype)
        our_tokens, their_tokens = (each.recv() for each in sides)
        if dtype == "float32" and our_tokens != their_tokens:  # in bfloat16, rounding alone can change a token
            raise RuntimeError("the offloaded model generates other tokens")
        lines = []
        for task, tokens in TOKENS.items():
            turns = [[_ask(side, task) for side in sides] for _ in range(ROUNDS[task])]
            ours, theirs = (tokens / statistics.median(seconds) for seconds in zip(*turns, strict=True))
            lines.append(
                (*label, f"{task} {tokens} tokens, tokens/s", f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.2f}×")
            )
        ours, theirs = (_ask(side, "memory") for side in sides)
        return [
            *lines,
            (*label, "peak resident memory, MiB", f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}×"),
        ]


@contextmanager
def contender(name: str, dtype: str, url: str | None) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_work, args=(theirs, name, dtype, url))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.terminate()
        process.join()


def _ask(side: Connection, task: str) -> float:
    time.sleep(SETTLE_SECONDS)
    side.send(task)
    return float(side.recv())


@torch.no_grad()
def _work(pipe: Connection, name: str, dtype: str, url: str | None) -> None:
    if url is None:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    else:
        from gatedffn.client import Client
        from gatedffn.remote import from_pretrained

        model = from_pretrained(name, Client(url), dtype=dtype)
    text = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, : TOKENS["read"]]
    prompt, lengths = text[:, :PROMPT_TOKENS], dict.fromkeys(("min_new_tokens", "max_new_tokens"), TOKENS["generate"])
    tasks = {
        "generate": lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths),
        "read": lambda: model(text, logits_to_keep=1),
    }
    pipe.send(tasks["generate"]().tolist())
    while (task := pipe.recv()) in tasks:
        began = time.perf_counter()
        tasks[task]()
        pipe.send(time.perf_counter() - began)
    pipe.send(status_bytes(psutil.Process(), "VmHWM") / 2**20)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=MODELS)
    parser.add_argument("--dtype", default="bfloat16", help="of both contenders")
    given = parser.parse_args()
    results = [line for model in given.models for line in compare(model, given.dtype)]
    print(table(("model", "dtype", "", "offloaded", "transformers alone", "ratio"), results))
