"""The environments. Importing this registers them with Gymnasium."""

from typing import NamedTuple

import gymnasium as gym

from oce_envs.sampling.generative_model import GenerativeModel


class Entry(NamedTuple):
    entry_point: str
    max_episode_steps: int
    summary: str


CATALOGUE = {
    "OCE-HardValue-v0": Entry(
        "hard:HardValueEnv", 100, "Lotteries whose values are hard to tell apart."
    ),
    "OCE-HardPolicy-v0": Entry(
        "hard:HardPolicyEnv", 100, "Lotteries whose best action is hard to find."
    ),
    "OCE-ImpossibleValue-v0": Entry(
        "hard:ImpossibleValueEnv", 100, "A loss too rare to see decides the worst case."
    ),
    "OCE-ImpossiblePolicy-v0": Entry(
        "hard:ImpossiblePolicyEnv", 100, "Two actions, one of which hides a rare loss."
    ),
    "OCE-Cliff-v0": Entry("cliff:CliffEnv", 100, "The short path by the edge, or the long one."),
    "OCE-MachineReplacement-v0": Entry(
        "machine_replacement:MachineReplacementEnv",
        100,
        "Repair early, or risk a costly breakdown.",
    ),
    "OCE-Inventory-v0": Entry(
        "inventory:InventoryEnv", 100, "How much to order under random demand."
    ),
    "OCE-RiverSwim-v0": Entry(
        "river_swim:RiverSwimEnv", 100, "A sure small reward, or a large one upstream."
    ),
    "OCE-GamblersRuin-v0": Entry(
        "gamblers_ruin:GamblersRuinEnv", 100, "How much to stake, and when to stop."
    ),
    "OCE-Garnet-v0": Entry("garnet:GarnetEnv", 100, "A seeded random sparse model of any size."),
    "OCE-Tabular-v0": Entry("tabular:TabularEnv", 200, "Any MDP or model file, given as model=."),
}

for _id, _entry in CATALOGUE.items():
    gym.register(
        _id,
        f"oce_envs.envs.{_entry.entry_point}",
        max_episode_steps=_entry.max_episode_steps,
        # It goes on last, and so is outermost: `gym.make(id).sample` works.
        additional_wrappers=(GenerativeModel.wrapper_spec(seed=None),),
    )
