"""Other solvers. Each function builds a peer's model, and returns the call that solves it."""

import functools
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from oce_envs import MDP
from oce_envs.arrays import Floats, Ints

ERROR = 1e-6
Solver = Callable[[], Floats]


def _as_rows(mdp: MDP) -> tuple[Any, Floats, Ints, Ints]:
    """Sparse rows, their mean rewards, and their states and actions. Outcomes that differ only in
    their reward are merged. The end is one more state, and one with no action absorbs."""
    ends = mdp.terminated & ~mdp.idle[mdp.next_state]
    size, pairs = mdp.n_states + bool(ends.any()), np.flatnonzero(mdp.available)
    arrays = mdp.probability, np.where(ends, mdp.n_states, mdp.next_state), mdp.offsets
    rows = sparse.csr_matrix(arrays, (mdp.sizes.size, size))[pairs]
    reward = np.bincount(mdp.outcome_pairs(), mdp.probability * mdp.reward, mdp.sizes.size)[pairs]
    idle = np.setdiff1d(np.arange(size), pairs // mdp.n_actions)
    rows = sparse.vstack([rows, sparse.eye(size, format="csr")[idle]], format="csr")
    rows.sum_duplicates()
    states, actions = np.divmod(np.append(pairs, idle * mdp.n_actions), mdp.n_actions)
    return rows, np.append(reward, 0.0 * idle), states, actions


def quantecon(mdp: MDP, gamma: float, methods: list[str], horizon: int | None = None) -> Solver:
    """By the quickest of these methods or, with a horizon, by backward induction."""
    from quantecon.markov import DiscreteDP, backward_induction

    rows, reward, states, actions = _as_rows(mdp)
    problem = DiscreteDP(reward, rows, gamma, states, actions)
    if horizon:
        return lambda: backward_induction(problem, horizon)[0][0, : mdp.n_states]

    def run(method: str) -> Any:
        most = 200 if method == "pi" else 10**7  # Its policy iteration can cycle among ties.
        return problem.solve(method, epsilon=2 * ERROR, max_iter=most).v[: mdp.n_states]

    solvers = [functools.partial(run, method) for method in methods]
    return min(
        solvers, key=lambda x: len(solvers) > 1 and min(timeit.repeat(x, number=1, repeat=2))
    )


def mdpsolver(mdp: MDP, gamma: float) -> Solver:
    """It would start from its last answer, so each call has a model of its own."""
    import mdpsolver

    rows, reward, _, _ = _as_rows(mdp)

    def nested(column: Any) -> list[Any]:
        flat = [part.tolist() for part in np.split(column, rows.indptr[1:-1])]
        return [flat[i : i + mdp.n_actions] for i in range(0, len(flat), mdp.n_actions)]

    lists = {"tranMatProbs": nested(rows.data), "tranMatColumns": nested(rows.indices)}
    problems = [mdpsolver.model() for _ in range(12)]
    for problem in problems:
        problem.mdp(gamma, reward.reshape(mdp.available.shape).tolist(), **lists)

    def run() -> Floats:
        problem = problems.pop()
        problem.solve(tolerance=ERROR, parallel=False)
        return np.array(problem.getValueVector())

    return run


def storm(mdp: MDP, tau: float, gamma: float) -> Solver:
    """Nested CVaR as an interval MDP, with discounting as a sink. Storm rejects bounds of 0."""
    import stormpy
    from stormpy import Interval, models

    assert not mdp.rewards_vary
    builder = stormpy.datastructures.SparseMatrixBuilder[Interval](
        force_dimensions=False, has_custom_row_grouping=True
    )
    sink, n_pairs = mdp.n_states, mdp.sizes.size
    for pair in range(n_pairs):
        if pair % mdp.n_actions == 0:
            builder.new_row_group(pair)
        for k in range(mdp.offsets[pair], mdp.offsets[pair + 1]):
            p = mdp.probability[k]
            builder.add_next_value(
                pair, mdp.next_state[k], Interval(1e-12 * p, gamma * min(1, p / tau))
            )
        builder.add_next_value(pair, sink, Interval(1 - gamma))
    builder.new_row_group(n_pairs)
    builder.add_next_value(n_pairs, sink, Interval(1.0))
    rewards = [Interval(r) for r in (*mdp.reward[mdp.offsets[:-1]], 0.0)]
    paid = {"": models.SparseRewardModel[Interval](optional_state_action_reward_vector=rewards)}
    model = models.SparseMdp[Interval](
        models.SparseModelComponents[Interval](builder.build(), _labels(sink, "sink"), paid)
    )
    formula = stormpy.parse_properties('Rmax=? [F "sink"]')[0]
    environment = stormpy.Environment()
    environment.solver().min_max().precision = stormpy.Rational(1e-10)

    def run() -> Floats:
        robust = stormpy.UncertaintyResolutionMode.ROBUST
        result = stormpy.model_checking(
            model, formula, uncertainty_resolution_mode=robust, environment=environment
        )
        return np.array([result.get_value(s) for s in range(sink)])

    return run


def storm_shortest_path(mdp: MDP, tau: float | None) -> Callable[[], float]:
    """At gamma 1, from state 0, with costs and a last state that ends: the mean, or VaR at `tau`.

    Storm runs as it does by default: topological iteration to 1e-6, which proves no bound.
    """
    import stormpy
    from stormpy import models

    assert not mdp.rewards_vary
    builder = stormpy.datastructures.SparseMatrixBuilder[float](
        force_dimensions=False, has_custom_row_grouping=True
    )
    goal = mdp.n_states - 1
    n_pairs = goal * mdp.n_actions
    for pair in range(n_pairs):
        if pair % mdp.n_actions == 0:
            builder.new_row_group(pair)
        for k in range(mdp.offsets[pair], mdp.offsets[pair + 1]):
            builder.add_next_value(pair, mdp.next_state[k], mdp.probability[k])
    builder.new_row_group(n_pairs)
    builder.add_next_value(n_pairs, goal, 1.0)
    costs = [*(-mdp.reward[mdp.offsets[:n_pairs]]), 0.0]
    paid = {"cost": models.SparseRewardModel[float](optional_state_action_reward_vector=costs)}
    parts = builder.build(), _labels(goal, "goal"), paid
    model = models.SparseMdp[float](models.SparseModelComponents[float](*parts))
    text = 'Rmin=? [F "goal"]'
    if tau is not None:
        text = f'quantile(A, Pmax>={1 - tau} [F{{"cost"}}<=A "goal"])'
    formula = stormpy.parse_properties(text)[0]
    return lambda: -stormpy.model_checking(model, formula, only_initial_states=True).get_value(0)


def _labels(last: int, name: str) -> Any:
    """Storm's labels: state 0 is the start, and the last state has this name."""
    from stormpy import models

    labels = models.StateLabeling(last + 1)
    for label, state in (("init", 0), (name, last)):
        labels.add_label(label)
        labels.add_label_to_state(label, state)
    return labels
