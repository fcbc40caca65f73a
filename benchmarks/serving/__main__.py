"""gatedffn beside other model servers, under wrk. Each run is logged as it ends, and the tables come last.

python -m benchmarks.serving --only gatedffn mosec-onnx --rows 1 --seconds 2
python -m benchmarks.serving --tune --only mosec-onnx
"""

import argparse
from itertools import product
from pathlib import Path

from benchmarks.serving.chart import draw
from benchmarks.serving.comparison import NAMES, REPEATS, SECONDS, compare, report
from benchmarks.serving.contenders import BODIES, CLIENTS, LAYERS, ROWS, Cell
from benchmarks.serving.tuning import tune

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
parser.add_argument("--rows", nargs="+", type=int, choices=ROWS, default=ROWS)
parser.add_argument("--bodies", nargs="+", choices=BODIES, default=BODIES)
parser.add_argument("--clients", nargs="+", type=int, choices=CLIENTS, default=CLIENTS)
parser.add_argument("--layers", nargs="+", default=LAYERS, metavar="D_MODELxD_FF", help="--tune a new one first")
parser.add_argument("--seconds", type=int, default=SECONDS, help="of each run")
parser.add_argument("--repeats", type=int, default=REPEATS, help="the best run counts")
parser.add_argument("--against", metavar="CHECKOUT", help="also time the gatedffn in this folder")
parser.add_argument("--chart", type=Path, metavar="FILE.svg")
parser.add_argument("--tune", action="store_true", help="try the peers' settings, and write the best to settings.csv")
given = parser.parse_args()

cells = [Cell(*each) for each in product(given.layers, given.rows, given.bodies, given.clients)]
if given.tune:
    tune(given.only, cells, given.seconds, given.repeats)
else:
    results = compare([*given.only, *filter(None, [given.against])], cells, given.seconds, given.repeats)
    print(report(results))
    if given.chart:
        given.chart.write_text(draw(results), "utf-8")
