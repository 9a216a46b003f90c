"""A study's folder. Each finished batch is one SQLite transaction, so a crash loses none."""

import json
import platform
import sqlite3
from importlib import metadata
from pathlib import Path
from typing import Any

from oce_envs.storage import replacing
from oce_lab.studies.trials import Outcomes, Result, Trial

VERSION = 1
_OUTPUTS = (
    "trials.sqlite",
    "trials.csv",
    "results.csv",
    "summary.json",
    "figure.png",
    "figure.svg",
)
_PACKAGES = ("oce-envs", "numpy", "numba", "scipy", "gymnasium", "stable-baselines3", "torch")


class Store:
    """The trials of one spec. A folder that belongs to any other is refused."""

    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        self.folder, record = folder, folder / "spec.json"
        identity = json.loads(json.dumps(identity))
        if record.exists():
            saved = read_json(record)
            if changed := _differences(saved, identity):
                raise ValueError(
                    f"{folder} holds the results of another spec, which differs in {changed}; "
                    "choose another folder"
                )
        elif taken := [name for name in _OUTPUTS if (folder / name).exists()]:
            raise ValueError(
                f"{folder} has a {taken[0]} that is not this study's; choose another folder"
            )
        else:
            saved = identity | {"versions": []}
        folder.mkdir(parents=True, exist_ok=True)
        if (versions := _versions()) not in saved["versions"]:
            write_json(record, saved | {"versions": [*saved["versions"], versions]})
        self._database = sqlite3.connect(folder / "trials.sqlite", timeout=60)
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS trials (point, instance, budget, repeat, result, "
            "PRIMARY KEY (point, instance, budget, repeat)) WITHOUT ROWID"
        )

    def results(self) -> dict[Trial, Result]:
        rows = self._database.execute("SELECT * FROM trials")
        return {Trial(*row[:4]): json.loads(row[4]) for row in rows}

    def add(self, outcomes: Outcomes) -> None:
        """Errors are not kept, so that the next run tries them again."""
        rows = [
            (*trial, json.dumps(result)) for trial, result in outcomes if isinstance(result, dict)
        ]
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO trials VALUES (?, ?, ?, ?, ?)", rows)

    def close(self) -> None:
        self._database.close()


def write_json(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path) as scratch:
        tagged = {"format": "oce-envs study", "version": VERSION} | contents
        scratch.write_text(json.dumps(tagged, indent=1, allow_nan=False) + "\n", "utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = dict(json.loads(path.read_text("utf-8")))
        kind, version = contents["format"], contents["version"]
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        kind, version = None, None
    if kind != "oce-envs study":
        raise ValueError(f"{path} is missing, or is not a study's file")
    if version != VERSION:
        raise ValueError(f"{path} has format version {version}; upgrade oce-envs to read it")
    return contents


def _differences(saved: dict[str, Any], identity: dict[str, Any]) -> str:
    keys = [key for key, value in identity["spec"].items() if saved["spec"].get(key) != value]
    return ", ".join(keys + ["its model files"] * (saved["files"] != identity["files"]))


def _versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {"python": platform.python_version()} | {n: d.version for n, d in found.items() if d}
