"""Runs the benchmarks, and rewrites their tables in benchmarks/results/. The peers are installed on first use.

python -m benchmarks [SECTION ...]
"""

import argparse
import os
import subprocess
import sys
from typing import NamedTuple

from benchmarks.environment import CPU_PEERS, NO_TELEMETRY, PEERS, ROOT, Environment, describe

RESULTS = ROOT / "benchmarks/results"


class Section(NamedTuple):
    title: str
    command: str  # a module that prints Markdown, and its arguments
    packages: str = ""  # whose versions matter
    environment: Environment | None = None  # if the module itself imports the peers


SECTIONS = {
    "serving": Section(
        "Serving", "serving --chart docs/performance.svg", "nvidia-pytriton mosec onnxruntime fastapi uvicorn"
    ),
    "costs": Section("The cost of the server's processes", "costs", "fastapi uvicorn"),
    "interfaces": Section("The other routes, start-up and memory", "interfaces", "httpx tritonclient transformers"),
    "offload": Section("Models under offload", "offload", "transformers"),
    "clients": Section("The Python clients", "clients", "httpx tritonclient"),
    "kernel": Section("The dense CPU kernel", "cpu_kernel", environment=PEERS),
    "cpu-peers": Section(
        "Mixtures and quantised weights on the CPU", "cpu_peers", "numba kt-kernel onnxruntime", CPU_PEERS
    ),
    "quantization": Section("The cost of `--quantize`", "quantization_accuracy", "transformers"),
    "weights-memory": Section("Memory for weights", "weights_memory"),
    "activations": Section("Activations", "activations", "numba"),
    "overload": Section("Overload", "overload"),
    "soak": Section("Soak", "soak"),
}


def measure(section: Section) -> str:
    """In a process of its own, so that no section competes with another's threads."""
    module, *arguments = section.command.split()
    python = section.environment.python() if section.environment else sys.executable
    command = [python, "-m", f"benchmarks.{module}", *arguments]
    tables = subprocess.check_output(command, cwd=ROOT, env=os.environ | NO_TELEMETRY, encoding="utf-8")
    return f"{tables.strip()}\n\n{describe(*section.packages.split())}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"among {', '.join(SECTIONS)}; all by default")
    names = parser.parse_args().sections or SECTIONS
    for name in names:
        if name not in SECTIONS:
            parser.error(f"no section is named {name}; they are {', '.join(SECTIONS)}")
    for name in names:
        text = f"# {SECTIONS[name].title}\n\nFrom `python -m benchmarks {name}`.\n\n{measure(SECTIONS[name])}\n"
        print(text, flush=True)
        (RESULTS / f"{name}.md").write_text(text, "utf-8")


if __name__ == "__main__":
    main()
