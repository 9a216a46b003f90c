"""A model's files: an .npz archive, or a table with one row for each outcome."""

import dataclasses
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from oce_envs.arrays import Bools, Floats, Ints, read_only
from oce_envs.checks import PathLike
from oce_envs.core.domain import parse_header, start_states
from oce_envs.core.frames import is_any_frame
from oce_envs.core.labels import Labels
from oce_envs.core.mdp import ARRAY_TYPES, MDP, Origin, replaced
from oce_envs.core.outcomes import Columns, PairError, fields_from_indices, signal_columns
from oce_envs.core.spelling import ascending, find_labels, spell
from oce_envs.data.archives import read_archive, write_archive
from oce_envs.data.files import Coded, replacing, write_csv_table
from oce_envs.data.headers import SAMPLE, Layout, plain_heading

if TYPE_CHECKING:
    from oce_envs.data.table import Table

SUFFIXES = (".npz", ".csv", ".tsv", ".txt")
_VERSION = 3
_POSITIONS = {name: f"{name}_position" for name in ("state", "action", "next_state")}
"""The columns that give the order of the labels, where that is not ascending."""
_DATA = re.compile(
    r"[-+\u2212]?[.,]?\d[\d.,]*(e[-+]?\d+|\s*/\s*\d+)?\s*%?|true|false|yes|no|[tfynx]",
    re.IGNORECASE,
)
_COUNTERS = re.compile(r"(unnamed\d*|row(id|nr|no|number)?|line|index|id|no?|nr)?")
_LAYOUT = Layout(
    required=("state", "action", "next_state", "probability", "reward"),
    optional=("terminated", "initial"),
    descriptive=tuple(_POSITIONS.values()),
    # A model has no time limit, so here, unlike in a log, these names can mean only one thing.
    synonyms=dict.fromkeys(("done", "end", "ends"), "terminated")
    | {plain_heading(name): name for name in _POSITIONS.values()},
    has_signals=True,
)


def load(path: Any, ignore: Iterable[str] | str = ()) -> MDP:
    """See `MDP.load`."""
    if isinstance(path, str | os.PathLike):
        if _is_archive(path):
            return _read_npz(path)
    elif not is_any_frame(path):
        raise ValueError(
            "give the path of a file, or a DataFrame of pandas or Polars, "
            f"not a {type(path).__name__}"
        )
    return _read_table(path, [ignore] if isinstance(ignore, str) else list(ignore))


def save(mdp: MDP, path: PathLike) -> None:
    """See `MDP.save`."""
    if not _is_archive(path):
        return _write_csv(mdp, path)
    header = mdp.domain.header() | {"from_costs": mdp.from_costs}
    header |= {"start": mdp.origin.start, "signals": list(mdp.signals)}
    arrays = {name: getattr(mdp, name) for name in ARRAY_TYPES}
    # A signal's name is the user's text, which must not become a path in the archive.
    arrays |= {f"signal_{i}": column for i, column in enumerate(mdp.signals.values())}
    arrays |= {} if mdp.counts is None else {"counts": mdp.counts}
    write_archive(path, "model", _VERSION, header, arrays)


def _is_archive(path: PathLike) -> bool:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"a model's file must end in .csv or .npz, unlike {path}")
    return suffix == ".npz"


def _read_npz(path: PathLike) -> MDP:
    header, arrays = read_archive(path, "model", _VERSION)
    try:
        # The constructor checks all that kernels trust.
        fields: dict[str, Any] = {name: arrays[name] for name in ARRAY_TYPES}
        fields["state_labels"], fields["action_labels"], *firsts = parse_header(header)
        fields["first_state"], fields["first_action"] = firsts
        names = enumerate(header.get("signals", ()))
        fields["signals"] = {name: arrays[f"signal_{i}"] for i, name in names}
        fields["counts"] = arrays.get("counts")
        origin = Origin(header.get("start", "given"))
        return MDP(**fields, from_costs=bool(header.get("from_costs")), origin=origin)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"cannot read {path} as a saved model: {error}") from None


def _read_table(source: Any, ignore: Sequence[str] = ()) -> MDP:
    """The model in a CSV file or a data frame."""
    from oce_envs.data.sources import open_table  # It loads pyarrow.

    table = open_table(source, dataclasses.replace(_LAYOUT, ignored=ignore), "the data frame")
    # A file from `_write_csv` is read literally: its labels and its start are not inferred.
    saved = table.is_as_written()
    states, actions, columns = _ids(table, saved)
    _check_unread(table, states)
    states = _reorder(table, states, columns, "state", "next_state")
    actions = _reorder(table, actions, columns, "action")
    state, action, probability = columns["state"], columns["action"], table.numbers("probability")
    columns |= {"probability": probability, "reward": table.rewards()}
    columns |= {name: table.numbers(name) for name in table.signals}
    if probability.min() < 0:
        raise table.error(int(probability.argmin()), f"probability {probability.min()} is negative")
    columns["terminated"] = table.flags("terminated")
    initial = _initial(table, state, len(states)) if "initial" in table else None
    try:
        fields = fields_from_indices(columns, initial, states, actions, saved)
        mdp = MDP(**fields, from_costs="cost" in table, origin=Origin.of(initial))
    except PairError as error:
        s, a = divmod(error.pair, len(actions))
        raise table.error(int(((state == s) & (action == a)).argmax()), str(error)) from None
    except ValueError as error:
        raise ValueError(f"{table.source}: {error}") from None
    if initial is not None:
        return mdp
    start = 0 if saved and (state[1:] >= state[:-1]).all() else _default_start(mdp, state, table)
    return replaced(mdp, initial=read_only((np.arange(mdp.n_states) == start).astype(float)))


def _check_unread(table: "Table", states: Labels) -> None:
    """Numbers, flags or states in an unknown column may be part of the problem. Notes are not."""
    for heading, given in table.unread:
        cells = [cell.strip() for cell in given if cell.strip()]
        found = find_labels(states, cells)
        n_data = sum(i >= 0 or bool(_DATA.fullmatch(x)) for i, x in zip(found, cells, strict=True))
        if 2 * n_data >= len(cells) > 0 and not _is_index(heading, cells, len(table)):
            raise ValueError(
                f"{table.source}: the column {heading.strip()!r} is unknown, and to leave it out "
                "may change the problem. Call it `initial` if it gives the chance of starting in "
                "the row's state, `terminated` if the outcome ends the episode, or `signal:NAME` "
                "if it is a number to keep beside the reward. If it tells "
                "several models apart, give each its own table. Otherwise leave it out, with "
                f"MDP.load(..., ignore=[{heading.strip()!r}]) or the command's --set ignore=NAME"
            )


def _is_index(heading: str, cells: list[str], n_rows: int) -> bool:
    """Whether each row has a number of its own, under a counter's name or one above the last."""
    if len(set(cells)) < min(n_rows, SAMPLE) or not all(map(str.isdecimal, cells)):
        return False
    numbers = list(map(int, cells))
    counts_up = len(numbers) > 2 and set(np.diff(numbers)) == {1}
    return counts_up or bool(_COUNTERS.fullmatch(plain_heading(heading)))


def _reorder(table: "Table", labels: Labels, columns: Columns, *names: str) -> Labels:
    """The labels in the order that the table gives, if any. The columns `names` are renumbered."""
    given = {name: _POSITIONS[name] for name in names if _POSITIONS[name] in table}
    if not given:
        return labels
    position = np.full(len(labels), -1)
    stated = {name: table.whole_numbers(heading) for name, heading in given.items()}
    for name, column in stated.items():
        position[columns[name]] = column
    agree = all((position[columns[name]] == column).all() for name, column in stated.items())
    if not agree or position.min() < 0 or np.unique(position).size < position.size:
        raise ValueError(
            f"{table.source}: {' and '.join(given.values())} must give each label one number of "
            "its own, in every row. Without such columns, the labels are in ascending order"
        )
    order = np.argsort(position)
    columns.update({name: np.argsort(order)[columns[name]] for name in names})
    return [labels[i] for i in order]


def _ids(table: "Table", saved: bool) -> tuple[Labels, Labels, Columns]:
    """The labels of the states and the actions, and the three columns of ids as indices."""

    def read(tuples: bool) -> tuple[Labels, Labels, Columns]:
        states, (state, after) = table.labels("state", "next_state", literal=saved, tuples=tuples)
        actions, (action,) = table.labels("action", literal=saved, tuples=tuples)
        return states, actions, {"state": state, "action": action, "next_state": after}

    def in_order(_: Labels, actions: Labels, ids: Columns) -> bool:
        pair = ids["state"].astype(np.int64) * len(actions) + ids["action"]
        return bool((np.diff(pair) >= 0).all())

    found = read(tuples=True)
    # A saved file lists its labels in order. If they are in order only as names, as "(-1, 0)"
    # before "(-2, 0)" is, they were names, and to read them as tuples would renumber the model.
    if saved and tuple in map(type, (*found[0], *found[1])) and not in_order(*found):
        return names if in_order(*(names := read(tuples=False))) else found
    return found


def _default_start(mdp: MDP, state: Ints, table: "Table") -> int:
    """The start of a table that has no `initial` column, whose rows are for these states."""
    live = ~_final(mdp)
    labels = mdp.state_labels
    lowest = int(mdp.has_action.argmax())
    if isinstance(labels[lowest], int | float) or not live.any():
        return lowest
    listed_first, sorted_first = int(state[live[state].argmax()]), int(live.argmax())
    start = 0 if live[0] else listed_first
    if listed_first != sorted_first:
        warnings.warn(
            f"{table.source} has no initial column, so it starts in {labels[start]!r}. Its rows "
            f"begin with {labels[listed_first]!r} and its sorted names with "
            f"{labels[sorted_first]!r}; add that column to say which state is meant",
            stacklevel=5,
        )
    return start


def _final(mdp: MDP) -> Bools:
    """The states that have no action, or that can only stay or end the episode for nothing."""
    state = mdp.outcome_pairs() // mdp.n_actions
    final = np.ones(mdp.n_states, bool)
    final[state[np.where(mdp.terminated, mdp.reward != 0, mdp.next_state != state)]] = False
    return final


def _initial(table: "Table", state: Ints, n_states: int) -> Floats:
    """A state's chance of being the start, from any of its rows."""
    column = table.numbers("initial")
    given = column != 0
    initial = np.zeros(n_states)
    initial[state[given]] = column[given]
    clash = given & (column != initial[state])
    if clash.any():
        raise table.error(int(clash.argmax()), "this state has two different initial probabilities")
    return initial


def _write_csv(mdp: MDP, path: PathLike) -> None:
    """Keep the file only if it reads back as the same model."""
    if mdp.counts is not None:
        raise ValueError(f"{path} would lose the counts of this estimated model. Save it as .npz")
    start_states(mdp.initial)  # A file without one would have the default.
    state, action = np.divmod(mdp.outcome_pairs(), mdp.n_actions)
    states, actions = list(map(spell, mdp.state_labels)), list(map(spell, mdp.action_labels))
    columns: dict[str, Iterable[Any]] = {
        "state": Coded(states, state),
        "action": Coded(actions, action),
        "next_state": Coded(states, mdp.next_state),
        "probability": mdp.probability,
    }
    columns |= {"cost": 0.0 - mdp.reward} if mdp.from_costs else {"reward": mdp.reward}
    if mdp.can_terminate:
        columns["terminated"] = mdp.terminated.astype(np.int32)
    # A start in a final state is spelt out, so that it outlasts a spreadsheet's saving the file.
    is_first = mdp.origin.start == "default" and mdp.initial[0] == 1
    if not is_first or (mdp.has_action[0] and _final(mdp)[0]):
        columns["initial"] = Coded(mdp.initial.tolist(), state)
    indices = {"state": state, "action": action, "next_state": mdp.next_state}
    for name, heading in _POSITIONS.items():
        labels = list(mdp.action_labels if name == "action" else mdp.state_labels)
        if labels != ascending(labels):
            columns[heading] = indices[name]
    columns |= signal_columns(mdp.signals)
    with replacing(path) as scratch:
        write_csv_table(scratch, columns)
        try:
            with warnings.catch_warnings(action="ignore"):  # They would be about the scratch file.
                faithful = _read_table(scratch) == mdp
        except ValueError:
            faithful = False
        if not faithful:
            raise ValueError(
                f"{path} would lose part of this model: a CSV file cannot hold unused states or "
                "actions, labels other than whole numbers, names and tuples, "
                "or spaces that do not start at 0. Save it as .npz"
            )
