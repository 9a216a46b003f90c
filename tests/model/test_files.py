import csv
import io
import zipfile

import gymnasium as gym
import numpy as np
import pytest

from oce_envs import MDP, evaluate, solve
from oce_envs.model import sheet
from oce_envs.storage import write_archive
from tests.oracles import random_mdp

MODEL = """state,action,next_state,probability,reward
1,1,1,0.25,-1.5
1,1,2,0.75,2
1,2,1,1,0.125
2,1,1,1,3
2,2,2,1,0
"""
POLICY = """state,action,probability
1,1,0.25
1,2,0.75
2,1,1
"""


def cells(text, change):
    return "\n".join(",".join(change(line.split(","))) for line in text.splitlines())


VARIANTS = {
    "semicolons and decimal commas": lambda t: t.replace(",", ";").replace(".", ","),
    "tabs": lambda t: t.replace(",", "\t"),
    "BOM and CRLF": lambda t: "\ufeff" + t.replace("\n", "\r\n"),
    "upper case": str.upper,
    "spaces": lambda t: t.replace(",", " ,  "),
    "empty rows": lambda t: t.replace("\n", "\n\n,,,,\n  \n"),
    "a title": lambda t: 'My "model", v2\n\n' + t,
    "a separator hint": lambda t: "sep=;\n" + t.replace(",", ";"),
    "columns reversed": lambda t: cells(t, reversed),
    "all quoted": lambda t: cells(t, lambda row: [f' "{cell}"' for cell in row]),
    "an index and an empty column": lambda t: cells(t, lambda row: ["x", *row, ""]),
    "rows reversed": lambda t: "\n".join(t.splitlines()[:1] + t.splitlines()[:0:-1]),
    "ids as floats": lambda t: t.replace("\n1,", "\n1.0,"),
    "percentages": lambda t: t.replace("0.25", "25%").replace("0.75", "75 %"),
    "the other names": lambda t: t.replace("next_state", "idstateto").replace(
        "state,action", "idstatefrom,idaction"
    ),
}


@pytest.fixture
def write(tmp_path):
    def save(text, name="model.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return save


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_read_as_the_clean_file(write, variant):
    mdp = MDP.load(write(VARIANTS[variant](MODEL)))
    assert mdp == MDP.from_outcomes(
        [0, 0, 0, 1, 1],
        [0, 0, 1, 0, 1],
        [0, 1, 0, 0, 1],
        [0.25, 0.75, 1, 1, 1],
        [-1.5, 2, 0.125, 3, 0],
        state_labels=[1, 2],
        action_labels=[1, 2],
    )
    policy = write(VARIANTS[variant](POLICY), "policy.csv")
    assert evaluate(mdp, policy, "mean", 0.9).policy.tolist() == [[0.25, 0.75], [1, 0]]


def test_names_gaps_endings_and_a_start(write):
    mdp = MDP.load(
        write(
            "State,Action,Next State,Probability,Reward,Terminated,Initial\n"
            "s10,40,end,1,5,TRUE,\ns2,7,s10,1,1,no,1\ns2,40,s2,1,0,,\n"
        )
    )
    assert (mdp.state_labels, mdp.action_labels) == (("end", "s2", "s10"), (7, 40))
    assert solve(mdp, "mean", 0.5).start_value == pytest.approx(3.5)
    policy = write("state,action\nS2,7\ns10,40\n", "policy.csv")
    assert evaluate(mdp, policy, "mean", 0.5).values == pytest.approx([0, 3.5, 5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "title\n" + MODEL.replace("2,1,1,1,3", "\n2,1,1,1,three"),
            "line 7: reward 'three' is not a number",
        ),
        (MODEL.replace("0.125", "nan"), "line 4: reward 'nan' is not a finite"),
        (MODEL.replace("0.125", ""), "line 4: reward '' is not a number"),
        (MODEL.replace("0.125", "0,125"), "line 4: 6 fields"),
        (MODEL.replace("0.125", '"1,125"'), "line 4.*comma"),
        (MODEL.replace("0.25", "-0.25"), "line 2.*negative"),
        (MODEL.replace("0.75", "0.7"), "line 2: state 1, action 1.*sum to 0.95"),
        (MODEL.replace("2,2,2", "2,2,22"), "line 6.*state 22, which has no action"),
        (MODEL.replace("2,2,2", "2,,2"), "line 6: the action is missing"),
        (MODEL.replace("2,2,2", "a,2,A"), "letter case"),
        (MODEL.replace("reward", "cost"), "missing: reward"),
        (MODEL.replace("reward", "reward,Reward"), "two columns"),
        (MODEL.splitlines()[0] + "\n", "no rows"),
        ("", "no header"),
        (MODEL.replace("reward", "reward,is_terminal"), "meant as 'terminated'"),
        ("state;action;next_state;probability;reward\n0;0;0;1;1.250\n", "line 2.*ambiguous"),
        (MODEL.encode("utf-16"), "UTF-8"),
    ],
)
def test_faults_name_their_cause_and_line(write, text, message):
    with pytest.raises(ValueError, match=message):
        MDP.load(write(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("state,action\n0,1\n1,1\n", "line 2: state 0 is not among"),
        ("state,action\n1,1\n1,2\n", "line 3.*already has an action"),
        ("state,action\n1,1\n", "state 2.*missing"),
        (POLICY.replace("0.75", "0.5"), "line 2.*sum to 1"),
    ],
)
def test_faults_of_a_policy_file(write, text, message):
    with pytest.raises(ValueError, match=message):
        evaluate(write(MODEL), write(text, "policy.csv"), "mean", 0.9)


def test_many_models_in_one_file_are_refused(public_models):
    with pytest.raises(ValueError, match="sum to 100.*idoutcome"):
        MDP.load(public_models / "riverswim_outcomes.csv")


@pytest.mark.parametrize("suffix", [".npz", ".csv"])
def test_round_trips_lose_nothing(tmp_path, suffix):
    taxi = MDP.from_env(gym.make("Taxi-v4", is_rainy=True))
    for mdp in (taxi, *map(random_mdp, range(6))):
        mdp.save(tmp_path / f"m{suffix}")
        assert MDP.load(tmp_path / f"m{suffix}") == mdp


def test_what_csv_cannot_hold_is_refused(tmp_path):
    unordered = MDP.from_outcomes([0, 1], [0, 0], [1, 0], [1, 1], [0, 1], state_labels=["b", "a"])
    for mdp in (unordered, random_mdp(0).with_spaces(3, -1)):
        with pytest.raises(ValueError, match="npz"):
            mdp.save(tmp_path / "m.csv")
        mdp.save(tmp_path / "m.npz")
        assert MDP.load(tmp_path / "m.npz") == mdp
    assert [path.name for path in tmp_path.iterdir()] == ["m.npz"]


def test_a_label_never_becomes_a_formula(tmp_path):
    labels = ["'=x", "+A1", "-B2", "=SUM(1;2)", "@cmd"]
    mdp = MDP.from_outcomes(range(5), [0] * 5, range(5), [1] * 5, [0] * 5, state_labels=labels)
    mdp.save(tmp_path / "m.csv")
    rows = list(csv.reader((tmp_path / "m.csv").read_text().splitlines()))[1:]
    assert [row[0] for row in rows] == ["'" + label for label in labels]
    assert MDP.load(tmp_path / "m.csv") == mdp


def test_files_past_the_limits_are_refused(write, monkeypatch):
    wide = MODEL.splitlines()[0] + "".join(f"\n{i},{i},{i},1,0" for i in range(16_000))
    with pytest.raises(ValueError, match="16,000 states x 16,000 actions is past the limit"):
        MDP.load(write(wide))

    claim, packed = io.BytesIO(), io.BytesIO()
    np.lib.format.write_array_header_1_0(
        claim, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    )
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("reward.npy", claim.getvalue())
    with pytest.raises(ValueError, match="the limit is"):
        MDP.load(write(packed.getvalue(), "huge.npz"))

    monkeypatch.setattr(sheet, "MAX_ENTRIES", 4)
    with pytest.raises(ValueError, match="limit of 4 rows"):
        MDP.load(write(MODEL))


def test_foreign_newer_and_damaged_archives_are_refused(tmp_path):
    path = tmp_path / "m.npz"
    random_mdp(0).save(path)
    arrays = dict(np.load(path))
    np.savez(path, **arrays | {"next_state": arrays["next_state"] + 99})
    with pytest.raises(ValueError, match="out of range"):
        MDP.load(path)
    write_archive(path, "model", 2, {}, {})
    with pytest.raises(ValueError, match="version 2"):
        MDP.load(path)
    path.write_bytes(b"not a zip")
    with pytest.raises(ValueError, match="cannot read"):
        MDP.load(path)
