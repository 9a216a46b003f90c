"""Time every feature beside a peer or a floor, in one run. The peers come with the bench extra."""

import argparse
import importlib
import os

PARTS = ("planning", "static", "files", "inference", "command", "stepping")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the names of tables and jobs")
    parser.add_argument("--quick", action="store_true", help="leave out the large inputs")
    parser.add_argument("--memory", action="store_true", help="add our peak memory to each time")
    options = parser.parse_args()
    # Every library gets one thread. This must come before NumPy loads.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
    for part in PARTS:
        importlib.import_module(f"benchmarks.{part}")
    importlib.import_module("benchmarks.timing").run(options.only, options.quick, options.memory)
