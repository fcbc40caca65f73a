"""The routes other than plain `/ffn`, start-up and memory, each beside a baseline.

python -m benchmarks.interfaces [v2 memory ...]
"""

import argparse

from benchmarks.interfaces import resources, routes

TABLES = {
    "posted": routes.posted_weights,
    "activations": routes.activations,
    "hidden": routes.hidden,
    "v2": routes.inference_protocol,
    "modules": routes.many_modules,
    "mixture": routes.mixture,
    "start-up": resources.start_up,
    "memory": resources.memory,
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"among {', '.join(TABLES)}; all by default")
names = parser.parse_args().tables or TABLES
if unknown := set(names) - set(TABLES):
    parser.error(f"no table is named {min(unknown)}; they are {', '.join(TABLES)}")
for name in names:
    print(TABLES[name](), end="\n\n", flush=True)
