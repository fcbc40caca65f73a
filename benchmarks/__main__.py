"""Runs the benchmarks, and rewrites their tables and the chart in docs/. The peers are installed on first use.

python -m benchmarks [SECTION ...]
"""

import argparse
import os
import subprocess
import sys
from typing import NamedTuple

from benchmarks.environment import NO_TELEMETRY, PEERS, ROOT, Environment, describe

PAGE = ROOT / "docs/performance.md"


class Section(NamedTuple):
    command: str  # a module that prints Markdown, and its arguments
    packages: str = ""  # whose versions matter
    environment: Environment | None = None  # if the module itself imports the peers


SECTIONS = {
    "serving": Section("serving --chart docs/performance.svg", "nvidia-pytriton mosec onnxruntime fastapi uvicorn"),
    "interfaces": Section("interfaces", "httpx tritonclient transformers"),
    "kernel": Section("cpu_kernel", environment=PEERS),
    "activations": Section("activations", "numba"),
    "overload": Section("overload"),
    "soak": Section("soak"),
}


def measure(section: Section) -> str:
    """In a process of its own, so that no section meets another's threads."""
    module, *arguments = section.command.split()
    python = section.environment.python() if section.environment else sys.executable
    command = [python, "-m", f"benchmarks.{module}", *arguments]
    tables = subprocess.check_output(command, cwd=ROOT, env=os.environ | NO_TELEMETRY, encoding="utf-8")
    return f"{tables.strip()}\n\n{describe(*section.packages.split())}"


def splice(page: str, name: str, text: str) -> str:
    """The page, with `text` between the section's markers."""
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    before, _, rest = page.partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise SystemExit(f"{PAGE} needs the lines {begin} and {end}")
    return f"{before}{begin}\n\n{text}\n\n{end}{after}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"among {', '.join(SECTIONS)}; all by default")
    names = parser.parse_args().sections or SECTIONS
    for name in names:
        if name not in SECTIONS:
            parser.error(f"no section is named {name}; they are {', '.join(SECTIONS)}")
        splice(PAGE.read_text("utf-8"), name, "")  # a lost marker should not cost a long run
    for name in names:
        text = measure(SECTIONS[name])
        print(text, end="\n\n", flush=True)
        PAGE.write_text(splice(PAGE.read_text("utf-8"), name, text), "utf-8")


if __name__ == "__main__":
    main()
