"""An MDP as a CSV file: one row an outcome."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from oce_envs.arrays import Floats, Ints
from oce_envs.model.mdp import MDP, PairError
from oce_envs.model.sheet import Sheet, write_sheet
from oce_envs.storage import PathLike, replacing


def read_csv(path: PathLike) -> MDP:
    required = "state", "action", "next_state", "probability", "reward"
    sheet = Sheet(path, required, ("terminated", "initial"))
    states, (state, next_state) = sheet.labels("state", "next_state")
    actions, (action,) = sheet.labels("action")
    probability, reward = sheet.numbers("probability", "reward")
    if probability.min() < 0:
        raise sheet.error(int(probability.argmin()), f"probability {probability.min()} is negative")
    terminated = sheet.flags("terminated")
    initial = _initial(sheet, state, len(states)) if "initial" in sheet else None
    try:
        return MDP.from_outcomes(
            state,
            action,
            next_state,
            probability,
            reward,
            terminated,
            initial,
            state_labels=states,
            action_labels=actions,
        )
    except PairError as error:
        s, a = divmod(error.pair, len(actions))
        message = str(error)
        if sheet.other_columns:
            message += (
                f". The column {', '.join(sheet.other_columns)} was not read; if it tells several "
                "models apart, give each its own file"
            )
        raise sheet.error(int(((state == s) & (action == a)).argmax()), message) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _initial(sheet: Sheet, state: Ints, n_states: int) -> Floats:
    """A state's chance of being the start, from any of its rows."""
    (column,) = sheet.numbers("initial", blank="0")
    given = column != 0
    initial = np.zeros(n_states)
    initial[state[given]] = column[given]
    clash = given & (column != initial[state])
    if clash.any():
        raise sheet.error(int(clash.argmax()), "this state has two different initial probabilities")
    return initial


def write_csv(mdp: MDP, path: PathLike) -> None:
    """Keep the file only if it reads back as the same model."""
    state, action = np.divmod(mdp.outcome_pairs(), mdp.n_actions)
    columns: dict[str, Iterable[Any]] = {
        "state": map(mdp.state_labels.__getitem__, state),
        "action": map(mdp.action_labels.__getitem__, action),
        "next_state": map(mdp.state_labels.__getitem__, mdp.next_state),
        "probability": map(float, mdp.probability),
        "reward": map(float, mdp.reward),
    }
    if mdp.can_terminate:
        columns["terminated"] = map(int, mdp.terminated)
    if mdp.initial[0] != 1 or mdp.initial[1:].any():
        columns["initial"] = map(float, mdp.initial[state])
    with replacing(path) as scratch:
        write_sheet(scratch, columns)
        try:
            faithful = read_csv(scratch) == mdp
        except ValueError:
            faithful = False
        if not faithful:
            raise ValueError(
                f"{path} would lose part of this model: a CSV file cannot hold unused states or "
                "actions, labels out of ascending order, or spaces that do not start at 0. "
                "Save it as .npz"
            )
