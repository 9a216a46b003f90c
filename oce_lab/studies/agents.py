"""The agents that a study can name, and the one way in which it trains them."""

import functools
from dataclasses import dataclass
from typing import Any

from oce_envs import Risk
from oce_lab.plugins import import_path
from oce_lab.studies.spec import AgentSpec

# For each short name: its import path, and whether it draws from a generative model.
_KNOWN = {
    "MBOCEVI": ("oce_agents:MBOCEVI", True),
}


@functools.cache
def _factory(path: str, folder: str) -> Any:
    return import_path(path, [folder])


@dataclass(frozen=True)
class Learner:
    """An agent by its import path, which a worker resolves for itself."""

    name: str
    path: str
    arguments: dict[str, Any]
    generative: bool | None
    folder: str

    @classmethod
    def of(cls, spec: AgentSpec, folder: str) -> "Learner":
        if spec.id not in _KNOWN and not set(":.") & set(spec.id):
            raise ValueError(
                f"agent {spec.id!r} is neither MODULE:NAME nor one of {', '.join(_KNOWN)}"
            )
        path, generative = _KNOWN.get(spec.id, (spec.id, None))
        if spec.generative is not None:
            generative = spec.generative
        if not callable(_factory(path, folder)):
            raise ValueError(f"agent {spec.id!r} is not a class or a function")
        return cls(spec.name or spec.id, path, spec.arguments, generative, folder)

    def build(self, env: Any, risk: Risk, gamma: float, seed: int) -> Any:
        return _factory(self.path, self.folder)(
            env, risk=risk, gamma=gamma, seed=seed, **self.arguments
        )
