"""Stored policies: a saved agent, or a table of states and actions, perhaps with a budget."""

import math
import zipfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from oce_envs.arrays import Bools, Floats, Ints
from oce_envs.checks import SUM_TOLERANCE, PathLike
from oce_envs.core.coin import SIDES, Coin
from oce_envs.core.domain import Domain, check_size
from oce_envs.core.labels import Labels
from oce_envs.core.outcomes import check_signal_name
from oce_envs.core.plan_table import ANY_STEP, PlanTable
from oce_envs.core.policy import Policy
from oce_envs.core.policy_arrays import from_probabilities
from oce_envs.core.spelling import find_labels, guard, spell
from oce_envs.data.files import Coded, existing_file, replacing, write_csv_table
from oce_envs.data.headers import BUDGETS, COIN, SIDE, TAILS, Layout, plain_heading

_SIGNAL = "budget_signal"
POLICY_LAYOUT = Layout(
    required=("state", "action"),
    optional=("probability", "step", *BUDGETS, _SIGNAL, *COIN),
    synonyms={plain_heading(name): name for name in (*BUDGETS, _SIGNAL, *COIN)},
)
_BACKWARDS = "its budget_from must be less than its budget_below"
_NEEDS_A_STEP = "where other rows have a step, one that limits the budget needs a step too"
_HAS_AN_ACTION = "this state already has an action"
_NOT_ONE = "its state does not sum to 1; a random policy needs a row for each action it may take"


def is_agent_file(path: PathLike) -> bool:
    """Whether the file is an archive. An agent may be saved under any name."""
    return zipfile.is_zipfile(existing_file(path))


def read_policy(source: Any, domain: Domain, idle: Bools | None, horizon: int | None) -> Policy:
    """A CSV file or a data frame that uses the model's labels.

    A row with no action is like no row, as for a state in which the episode is over.
    """
    from oce_envs.data.sources import open_table  # It loads pyarrow.

    table = open_table(source, POLICY_LAYOUT, "the policy")
    if not any(name in table for name in COIN):
        return _read_rows(table, np.ones(len(table), bool), domain, idle, horizon)
    if absent := [name for name in COIN if name not in table]:
        raise ValueError(f"{table.source}: a plan with a coin needs the column {absent[0]}")
    names, codes = table.texts(SIDE)
    sides = np.array([name.lower() for name in names], object)[codes]
    if (unknown := ~np.isin(sides, [*SIDES, ""])).any():
        raise table.error(int(unknown.argmax()), "the coin_side must be heads, tails or empty")
    chance = _constant(table, TAILS, lambda x: 0 < x < 1, "above 0 and below 1")
    plans = []
    for side in SIDES:
        try:
            plans.append(_read_rows(table, (sides == side) | (sides == ""), domain, idle, horizon))
        except ValueError as error:
            raise ValueError(f"after {side}: {error}") from None
    return Coin(plans[0], plans[1], chance)


def _read_rows(
    table: Any, kept: Bools, domain: Domain, idle: Bools | None, horizon: int | None
) -> Policy:
    states = table.indices("state", domain.state_labels)
    actions = table.indices("action", domain.action_labels, allow_blank=True)
    chances = table.numbers("probability") if "probability" in table else np.ones(len(table))
    steps = table.whole_numbers("step") if "step" in table else np.full(len(table), ANY_STEP)
    check_size((int(steps.max()) + 1) * domain.n_states, domain.n_actions)
    pairs, acts = states * domain.n_actions + actions, kept & (actions >= 0)

    def refuse(bad: Bools, message: str) -> None:
        if (bad := bad & acts).any():
            raise table.error(int(bad.argmax()), f"{domain.name(pairs[bad.argmax()])}: {message}")

    refuse(chances < 0, "the probability is negative")
    is_played = domain.has_action[states] & (chances > 0)
    refuse(is_played & ~domain.available.flat[pairs], "the action is unavailable")
    if any(name in table for name in (*BUDGETS, _SIGNAL)):
        budget = _budget(table)
        lower, upper = table.limits(BUDGETS[0], -np.inf), table.limits(BUDGETS[1], np.inf)
        refuse(chances != 1, "a plan with a budget cannot be random")
        refuse((lower > upper) | (lower == np.inf) | (upper == -np.inf), _BACKWARDS)
        is_open = np.isinf(lower) & np.isinf(upper)
        refuse((steps < 0) & (steps >= 0).any() & ~is_open, _NEEDS_A_STEP)
        rows = np.lexsort((lower, states, steps))
        rows = rows[(acts & (lower < upper))[rows]]  # Rounding can leave a narrow range empty.
        overlaps, same = np.zeros(len(table), bool), _as_before(steps[rows], states[rows])
        overlaps[rows] = same & (lower[rows] < np.roll(upper[rows], 1))
        refuse(overlaps, "its range of the budget overlaps that of another row for this state")
        if not rows.size:
            raise ValueError(f"{table.source} has no row with an action")
        columns = steps[rows], states[rows], lower[rows], upper[rows], actions[rows]
        return PlanTable(domain, *columns, None, budget, _signal(table)).to_policy(idle)

    rows, is_random = np.flatnonzero(acts), "probability" in table
    places = (steps + 1) * domain.n_states + states
    keys, repeated = places * domain.n_actions + actions * is_random, np.ones(len(table), bool)
    repeated[rows[np.unique(keys[rows], return_index=True)[1]]] = False
    refuse(repeated, "it repeats an earlier row" if is_random else _HAS_AN_ACTION)
    totals = np.bincount(places, chances * acts)[places]
    refuse((totals > 0) & (np.abs(totals - 1) > SUM_TOLERANCE), _NOT_ONE)
    rules = np.zeros((int(steps.max()) + 2, *domain.available.shape))
    rules[steps[rows], states[rows], actions[rows]] = chances[rows]
    return _with_steps(rules, domain, idle, horizon)


def _as_before(*columns: Ints) -> Bools:
    """Whether each row equals the one before it."""
    return np.asarray(np.all([np.diff(x, prepend=-2) == 0 for x in columns], axis=0))


def _budget(table: Any) -> tuple[float, float]:
    """Its start and its discount factor."""
    if absent := [name for name in BUDGETS if name not in table]:
        raise ValueError(f"{table.source}: a plan with a budget needs the column {absent[0]}")
    # To pass over a column that a later version adds would play another plan.
    if unknown := [x for x in table.other_columns if plain_heading(x).startswith("budget")]:
        raise ValueError(
            f"{table.source}: the column {unknown[0]!r} is unknown. Remove or rename it"
        )
    start = _constant(table, BUDGETS[2], math.isfinite, "finite")
    return start, _constant(table, BUDGETS[3], lambda x: 0 < x <= 1, "above 0 and at most 1")


def _constant(table: Any, name: str, is_valid: Callable[[float], bool], valid: str) -> float:
    """A number of the whole plan, which must stand in one row at least."""
    column = table.limits(name, np.nan)
    rows = np.flatnonzero(~np.isnan(column))
    if not rows.size:
        raise ValueError(f"{table.source}: no row gives the {name}")
    if not is_valid(value := float(column[rows[0]])):
        raise table.error(rows[0], f"the {name} must be {valid}, not {value:g}")
    if (others := rows[column[rows] != value]).size:
        raise table.error(others[0], f"a plan has one {name}, and an earlier row has {value!r}")
    return value


def _signal(table: Any) -> str | None:
    """What the budget counts in place of the reward. It may stand in one row alone."""
    if _SIGNAL not in table:
        return None
    names, codes = table.texts(_SIGNAL)
    given = np.array(names, object)[codes]
    rows = np.flatnonzero(given != "")
    if not rows.size:
        raise ValueError(f"{table.source}: no row gives the {_SIGNAL}")
    if (others := rows[given[rows] != (name := given[rows[0]])]).size:
        raise table.error(others[0], f"a plan has one {_SIGNAL}, and an earlier row has {name!r}")
    return check_signal_name(name)


def _with_steps(rules: Floats, domain: Domain, idle: Bools | None, horizon: int | None) -> Policy:
    """The last of the `rules` is from the rows that have no step, and serves where others lack."""
    is_given, n_steps = np.asarray(rules.any(axis=2)), len(rules) - 1
    rules = np.where(is_given[..., None], rules, rules[-1])
    if (is_given[-1] | ~is_given.any(axis=0)).all():
        return replace(from_probabilities(rules, domain, idle), repeats=n_steps > 0)
    if n_steps != horizon:
        raise ValueError(
            f"this policy's column step makes it one for horizon {n_steps}, not {horizon}. For a "
            "rule that holds at every other step, give the state a row with no step"
        )
    return from_probabilities(rules[:-1], domain, idle)


def write_policy(path: PathLike, policy: Policy, reached: Bools | None = None) -> None:
    """Write its `PlanTable`. A spreadsheet has no infinity, so a limit that is none is empty."""
    domain, table = policy.domain, PlanTable.of(policy, reached)
    columns = dict[str, Any](table.columns())
    columns["state"] = _spelt(domain.state_labels, table.states, path)
    columns["action"] = _spelt(domain.action_labels, table.actions, path)
    for name, none in (("step", ANY_STEP), (BUDGETS[0], -math.inf), (BUDGETS[1], math.inf)):
        if name in columns:
            values, codes = np.unique(columns[name], return_inverse=True)
            columns[name] = Coded([None if x == none else x for x in values.tolist()], codes)
    with replacing(path) as scratch:
        write_csv_table(scratch, columns)


def _spelt(labels: Labels, indices: Ints, path: PathLike) -> Coded:
    """The cells for these labels, if each would be read as the label that it stands for."""
    used, codes = np.unique(indices, return_inverse=True)
    cells = [spell(labels[i]) for i in used.tolist()]
    found = np.array(find_labels(labels, [str(guard(cell)).strip() for cell in cells]))
    if (found != used).any():
        label = labels[indices[(found != used)[codes].argmax()]]
        raise ValueError(
            f"cannot write {path}: in a CSV file, the label {label!r} could not be told from "
            "another. Rename one of them"
        )
    return Coded(cells, codes)
