"""gatedffn beside other model servers, under wrk. Each run is logged as it ends, and the tables come last.

python -m benchmarks.serving --only gatedffn mosec-onnx --rows 1 --seconds 2
python -m benchmarks.serving --tune --only mosec-onnx
"""

import argparse
from pathlib import Path

from benchmarks.serving.chart import draw
from benchmarks.serving.comparison import LAYER, NAMES, REPEATS, SECONDS, compare, report
from benchmarks.serving.contenders import BODIES, CELLS, CLIENTS, ROWS
from benchmarks.serving.tuning import tune

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
parser.add_argument("--rows", nargs="+", type=int, choices=ROWS, default=ROWS)
parser.add_argument("--bodies", nargs="+", type=str.lower, choices=[each.lower() for each in BODIES])
parser.add_argument("--clients", nargs="+", type=int, choices=CLIENTS, default=CLIENTS)
parser.add_argument("--layer", default=LAYER, metavar="D_MODELxD_FF")
parser.add_argument("--seconds", type=int, default=SECONDS, help="of each run")
parser.add_argument("--repeats", type=int, default=REPEATS, help="the best run counts")
parser.add_argument("--chart", type=Path, metavar="FILE.svg")
parser.add_argument("--tune", action="store_true", help="try the peers' settings, and write the best to settings.csv")
given = parser.parse_args()

cells = [cell for cell in CELLS if cell.rows in given.rows and cell.clients in given.clients]
cells = [cell for cell in cells if not given.bodies or cell.body.lower() in given.bodies]
if given.tune:
    tune(given.only, cells, given.layer, given.seconds, given.repeats)
else:
    results = compare(given.only, cells, given.layer, given.seconds, given.repeats)
    print(report(results, given.layer))
    if given.chart:
        given.chart.write_text(draw(results, given.layer), "utf-8")
