"""Run the six studies of the paper's theorems, each into its own folder."""

import argparse
import time
from pathlib import Path

from oce_lab.cli import main

STUDIES = ("epsilon", "size", "horizon", "tau", "policy", "impossible")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `oce study`.")
    parser.add_argument("--out", type=Path, default=Path("results"))
    options, others = parser.parse_known_args()
    began = time.monotonic()
    for name in STUDIES:
        if status := main(["study", name, "--out", str(options.out / name), *others]):
            raise SystemExit(status)
    print(f"All done in {time.monotonic() - began:.0f} s.")
