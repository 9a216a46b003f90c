import csv
import io
import tracemalloc
import zipfile

import gymnasium as gym
import numpy as np
import pytest

from oce_envs import MDP, evaluate, solve
from oce_envs.core import domain
from oce_envs.data import sources
from oce_envs.data.archives import write_archive
from oce_envs.data.files import Coded, write_csv_table
from oce_lab.cli.options import mdp_of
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


def with_notes(text, notes, first=False):
    """One more column, with these notes by line number."""
    notes = {1: "notes"} | notes
    rows = [(line, notes.get(i, "")) for i, line in enumerate(text.splitlines(), 1)]
    return "".join(",".join(row[::-1] if first else row) + "\n" for row in rows)


NOTE = '"Checked by Ann, twice.\nSee ""f"", too."'
HEADER = MODEL.splitlines()[0]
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
    "a note and an empty column": lambda t: cells(t, lambda row: ["note", *row, ""]),
    "rows reversed": lambda t: "\n".join(t.splitlines()[:1] + t.splitlines()[:0:-1]),
    "ids as floats": lambda t: t.replace("\n1,", "\n1.0,"),
    "ids as long floats": lambda t: t.replace("\n1,", "\n1.00000000,").replace("\n2,", "\n2e+00,"),
    "notes of several lines": lambda t: with_notes(t, {2: NOTE, 3: '5" wide'}),
    "such notes first": lambda t: with_notes(t, {2: NOTE, 3: NOTE}, first=True),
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


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("notes", [{5: '"check'}, {5: '"', 6: '"'}, {4: '"', 6: '"'}])
def test_a_stray_quote_never_drops_rows(write, notes, newline, first):
    with pytest.raises(ValueError, match=f"line {min(notes)}: a quote"):
        MDP.load(write(with_notes(MODEL, notes, first).replace("\n", newline)))


def test_a_stray_quote_in_a_long_file_an_empty_row_or_a_policy(write):
    long = HEADER + "".join(f"\n0,{a},0,1,0" for a in range(200_000))
    gap = MODEL.replace("2,2,2", ",,,,\n2,2,2")
    for text in (long, gap):
        with pytest.raises(ValueError, match="line 6: a quote"):
            MDP.load(write(with_notes(text, {6: '"check'})))
    with pytest.raises(ValueError, match="line 3: a quote"):
        evaluate(write(MODEL), write(with_notes(POLICY, {3: '"', 4: '"'}), "p.csv"), "mean", 0.9)


def test_prose_with_many_commas_is_not_taken_for_rows(write):
    note = '"a, b, c, d, e, f, g\nh, i, j, k, l, m, n"'
    assert MDP.load(write(with_notes(MODEL, {2: note}))) == MDP.load(write(MODEL))


@pytest.mark.parametrize(
    ("texts", "labels"),
    [
        (("5", '5"'), (5, '5"')),
        (("5", '"5"""'), (5, '5"')),
        (('"""a"""', "a"), ('"a"', "a")),
        (("1", "01"), (1, "01")),
        (("001", "01"), ("001", "01")),
        (("01", "02"), (1, 2)),
        (("1", "1.000"), (1, "1.000")),
        (("0.000", "1.000"), (0, 1)),
        (("0.5000", "1.0000"), ("0.5000", "1.0000")),
    ],
)
def test_different_ids_stay_apart(write, texts, labels):
    a, b = texts
    path = write(f"{HEADER}\n{a},{a},{a},1,1\n{b},{b},{b},1,2\n")
    mdp = MDP.load(path)
    assert mdp.state_labels == mdp.action_labels == labels
    policy = write(f"state,action\n{b},{b}\n{a},{a}\n", "policy.csv")
    assert evaluate(mdp, policy, "mean", 0.5).values == pytest.approx([2, 4])
    assert mdp_of(path, str(labels[1])).initial.tolist() == [0, 1]
    mdp.save(path)
    assert MDP.load(path) == mdp


@pytest.mark.parametrize(
    "rows",
    [
        "s1,go,s2,1,1,0\ns2,go,end,1,4,1",
        "s1,go,s2,1,1,0\ns2,go,end,1,4,0\nend,go,end,1,0,0",
        "end,go,end,1,0,1\ns1,go,s2,1,1,0\ns2,go,end,1,4,1",
        "2,go,-1,1,4,1\n1,go,2,1,1,0",
        "s1,go,s2,1,1,0\ns2,go,0,1,4,1",
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_final_state_is_not_the_default_start(write, rows):
    mdp = MDP.load(write(f"{HEADER},terminated\n{rows}"))
    assert solve(mdp, "mean", 0.5).start_value == pytest.approx(3)


@pytest.mark.parametrize(("last", "value"), [("end", 3), ("won", 4)])
def test_a_start_that_is_open_to_doubt_is_named(write, last, value):
    path = write(f"{HEADER},done\nstart,go,middle,1,1,0\nmiddle,go,{last},1,4,1")
    with pytest.warns(UserWarning, match="no initial column"):
        assert solve(path, "mean", 0.5).start_value == pytest.approx(value)


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        ('"s","a","end",1.0,4.0,1', ("end", "s")),
        ('"end","a","end",1.0,0.0,0\n"s","a","end",1.0,4.0,0', ("end", "s")),
        ('"1.000","a","2.000",1.0,1e-07,0\n"2.000","a","1.000",1.0,4.0,0', ("1.000", "2.000")),
    ],
)
def test_a_saved_file_without_initial_starts_in_its_first_state(write, rows, labels):
    header = '"state","action","next_state","probability","reward","terminated"'
    path = write(f"{header}\n{rows}\n")
    mdp = MDP.load(path)
    assert (mdp.state_labels, mdp.initial.tolist()) == (labels, [1, 0])
    for again in (path, path.with_suffix(".npz")):
        mdp.save(again)
        assert MDP.load(again) == mdp


@pytest.mark.parametrize("fmt", ["%.18e", "%.8f", "%.3f", "%g"])
@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_what_savetxt_writes(tmp_path, fmt, delimiter):
    rows = np.array([[0, 0, 1, 1, 1.25, 0], [1, 1, 10, 1, 4, 1]])
    header = f"{HEADER},terminated".replace(",", delimiter)
    np.savetxt(tmp_path / "m.csv", rows, fmt, delimiter, header=header)
    np.savetxt(tmp_path / "p.csv", rows[:, :2], fmt, ",", header="state,action")
    mdp = MDP.load(tmp_path / "m.csv")
    assert (mdp.state_labels, mdp.action_labels) == ((0, 1, 10), (0, 1))
    assert evaluate(mdp, tmp_path / "p.csv", "mean", 0.5).start_value == pytest.approx(3.25)


def test_a_decimal_comma_only_in_initial(write):
    text = f"{HEADER},initial".replace(",", ";") + "\na;x;a;1;1;0,25\nb;x;b;1;2;0,75"
    assert MDP.load(write(text)).initial.tolist() == [0.25, 0.75]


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
        (MODEL.replace("reward", "gain"), "missing: reward or cost"),
        (MODEL.replace("reward", "reward,Reward"), "two columns"),
        (MODEL.splitlines()[0] + "\n", "no rows"),
        ("", "no header"),
        (MODEL.replace("reward", "reward,is_terminal"), "meant as 'terminated'"),
        ("state;action;next_state;probability;reward\n0;0;0;1;1.250\n", "line 2.*ambiguous"),
        (f"{HEADER},terminated\n0,0,0,1,0,0.50", "line 2: terminated '0.50' must be true or false"),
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
    with pytest.raises(ValueError, match="idoutcome.*several models"):
        MDP.load(public_models / "riverswim_outcomes.csv")


@pytest.mark.parametrize("suffix", [".npz", ".csv"])
def test_round_trips_lose_nothing(tmp_path, suffix):
    taxi = MDP.from_env(gym.make("Taxi-v4", is_rainy=True))
    for mdp in (taxi, *map(random_mdp, range(6))):
        mdp.save(tmp_path / f"m{suffix}")
        assert MDP.load(tmp_path / f"m{suffix}") == mdp


def test_what_csv_cannot_hold_is_refused(tmp_path):
    unused = MDP.from_outcomes([0, 2], [0, 0], [2, 0], [1, 1], [0, 1])
    for mdp in (unused, random_mdp(0).with_spaces(3, -1)):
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


def test_states_that_share_no_actions_are_refused_before_the_table_is_built(write):
    path = write(HEADER + "".join(f"\n{i},a{i},{i},1,0" for i in range(15_000)))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="Reuse the same action names"):
            MDP.load(path)
        assert tracemalloc.get_traced_memory()[1] < 5e7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["m.csv", "m.npz"])
def test_a_saved_model_opens_though_its_states_share_no_actions(tmp_path, monkeypatch, name):
    ids = np.arange(1000)
    columns = ids, ids, ids, np.ones(1000), ids
    mdp = MDP.from_outcomes(*columns)
    mdp.save(tmp_path / name)
    monkeypatch.setattr(domain, "_SMALL_TABLE", 10)
    with pytest.raises(ValueError, match="Reuse"):
        MDP.from_outcomes(*columns)
    assert MDP.load(tmp_path / name) == mdp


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

    monkeypatch.setattr(sources, "MAX_ENTRIES", 4)
    with pytest.raises(ValueError, match="limit of 4 rows"):
        MDP.load(write(MODEL))


def test_foreign_newer_and_damaged_archives_are_refused(tmp_path):
    path = tmp_path / "m.npz"
    random_mdp(0).save(path)
    arrays = dict(np.load(path))
    np.savez(path, **arrays | {"next_state": arrays["next_state"] + 99})
    with pytest.raises(ValueError, match="out of range"):
        MDP.load(path)
    write_archive(path, "model", 99, {}, {})
    with pytest.raises(ValueError, match="version 99"):
        MDP.load(path)
    path.write_bytes(b"not a zip")
    with pytest.raises(ValueError, match="cannot read"):
        MDP.load(path)


def test_every_kind_of_column_is_written_as_the_csv_module_writes_it(tmp_path):
    """It has more rows than one block."""
    codes = np.random.default_rng(0).integers(7, size=40_000)
    floats = np.array([0.0, -0.0, 1 / 3, 1e-5, 1e16, np.inf, np.nan])
    cells = ['a "b",\nc', "=1", None, True, (1, 2), 7, np.float64(0.5)]
    given = {"@x": floats[codes], "n": -codes, "coded": Coded(cells, codes)}
    write_csv_table(tmp_path / "table.csv", given | {"listed": [cells[k] for k in codes]})
    plain = ['a "b",\nc', "'=1", None, True, (1, 2), 7, 0.5]
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(["'@x", "n", "coded", "listed"])
    writer.writerows([floats.item(k), -k, plain[k], plain[k]] for k in codes.tolist())
    assert (tmp_path / "table.csv").read_bytes() == text.getvalue().encode()
