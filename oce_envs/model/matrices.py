"""An MDP from transition and reward matrices."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from oce_envs.checks import check_floats
from oce_envs.model.domain import check_size
from oce_envs.model.mdp import MDP


def from_arrays(P: Any, R: Any, initial: ArrayLike | None) -> MDP:
    """See `MDP.from_arrays`. A row of zeros in `P` is an unavailable pair."""
    import scipy.sparse

    sparse: Any = scipy.sparse  # Its stubs narrow `issparse` to a class without methods.

    if sparse.issparse(P):
        if P.ndim != 2 or 0 in P.shape or P.shape[0] % P.shape[1]:
            raise ValueError(f"a sparse P must have shape (S*A, S), not {P.shape}")
        n_states, n_actions = P.shape[1], P.shape[0] // P.shape[1]
        check_size(n_states, n_actions, P.nnz)
        entries = P.tocoo()
        keep = entries.data != 0
        pair, next_state, probability = entries.row[keep], entries.col[keep], entries.data[keep]
    else:
        P = np.asarray(P)
        if P.ndim != 3 or P.shape[0] != P.shape[2] or P.size == 0:
            raise ValueError(f"a dense P must have shape (S, A, S), not {P.shape}")
        n_states, n_actions = P.shape[:2]
        flat = P.reshape(-1, n_states)
        pair, next_state = np.nonzero(flat)
        probability = flat[pair, next_state]
    if pair.size == 0:
        raise ValueError("P is all zeros")

    state, action = np.divmod(pair, n_actions)
    R = sparse.csr_array(R) if sparse.issparse(R) else check_floats("R", R)
    if R.shape == (n_states, n_actions):
        reward = R[state, action]
    elif R.shape in (P.shape, (n_states * n_actions, n_states)):
        reward = (R if R.ndim == 2 else R.reshape(-1, n_states))[pair, next_state]
    else:
        raise ValueError(f"R must have shape {(n_states, n_actions)} or {P.shape}, not {R.shape}")
    return MDP.from_outcomes(
        state,
        action,
        next_state,
        probability,
        reward,
        initial=initial,
        state_labels=range(n_states),
        action_labels=range(n_actions),
    )
