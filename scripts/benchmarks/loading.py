"""Loading takes time and memory in proportion to the file."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.csv

from benchmarks.timing import in_new_process, peak_bytes, show, timed
from oce_envs import MDP
from oce_envs.envs.garnet import garnet


def _load(path: Path) -> tuple[float, int]:
    before = peak_bytes()
    return timed(lambda: MDP.load(path))[0], peak_bytes() - before


def run(quick: bool) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for size in (10**6,) if quick else (10**6, 10**7):
            mdp = garnet(size // 40, 4, 10)
            state, action = np.divmod(mdp.outcome_pairs(), 4)
            columns = {name: getattr(mdp, name) for name in ("next_state", "probability", "reward")}
            text, archive = Path(folder, "model.csv"), Path(folder, "model.npz")
            pyarrow.csv.write_csv(pyarrow.table({"state": state, "action": action} | columns), text)
            mdp.save(archive)
            for path in (text, archive):
                seconds, memory = in_new_process(_load, path)
                rows.append(
                    (
                        path.suffix,
                        f"{size:,}",
                        path.stat().st_size / 1e6,
                        seconds,
                        round(memory / 1e6),
                    )
                )
    show("Loading", ("file", "rows", "MB", "seconds", "peak MB"), rows)
