import json

import pytest

from oce_envs import MDP
from oce_lab.comparison import Change, compare

# A gamble on 0 or 3, or a sure 1. Under CVaR the gamble is worth 3 - 1.5/tau, from tau = 1/2 up.
BET = MDP.from_outcomes(
    [0] * 3, [0, 0, 1], [0] * 3, [0.5, 0.5, 1], [0, 3, 1], [True] * 3, action_labels=["bet", "pass"]
)


def test_values_and_changes():
    result = compare(BET, {"timid": [1]}, 0.9, ["mean", "cvar:0.8", "cvar:0.6", "cvar:0.5"])
    assert result.start_values["risk-neutral"] == pytest.approx([1.5, 1.125, 0.5, 0])
    assert result.start_values["optimum"] == pytest.approx([1.5, 1.125, 1, 1])
    assert result.start_values["timid"] == pytest.approx([1] * 4)
    assert result.changes == [Change("cvar:0.6", 0, "bet", "pass")]


def test_the_command_draws_names_as_text(oce, tmp_path):
    model, policy, figure = tmp_path / "bet.csv", tmp_path / r"$\bad$.csv", tmp_path / "figure.svg"
    BET.save(model)
    oce("solve", model, "--risk", "cvar:0.1", "--gamma", 0.9, "--save-policy", policy)
    assert "0 (bet -> pass)" in oce("compare", model, policy, "--gamma", 0.9, "--plot", figure)[1]
    assert "bad" in figure.read_text()
    result = json.loads(oce("compare", model, policy, "--gamma", 0.9, "--json")[1])
    assert result["start_values"][str(policy)] == pytest.approx([1] * 11)
