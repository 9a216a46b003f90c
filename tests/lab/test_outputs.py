"""No command writes over an input, and a file that is replaced keeps its permissions."""

import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest

from oce_envs import MDP, blocks
from oce_envs.data.files import replacing
from oce_lab.cli.output import print_json

MODEL = blocks.lotteries([[0.5]])
SETTING = "--risk cvar:0.5 --gamma 0.5"
LEARN = f"{SETTING} --samples-per-pair 4"
STUDY = 'measure = "gap"\nrisks = ["mean"]\nseeds = 1\ngrid.total_timesteps = [8]\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MODEL.save("m.csv")
    MODEL.save("m.npz")
    Path("p.csv").write_text("state,action\n0,0\n1,0\n2,0\n")
    Path("s.toml").write_text(STUDY + 'environments = ["m.csv"]')
    Path("sub").mkdir()


@pytest.fixture
def refused(oce, monkeypatch):
    """Check that a command is refused with this message, before any work, and changes no file."""

    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    def check(line, message):
        for work in ("planning.solve", "learning.AGENTS", "planning.compare"):
            monkeypatch.setattr(f"oce_lab.cli.{work}", None)
        monkeypatch.setattr("oce_lab.studies.runner.Rounds", None)
        before = contents()
        status, _, errors = oce(*line.split())
        assert (status, contents()) == (1, before)
        assert message in errors

    return check


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("line", "source"),
    [
        (f"solve m.csv {SETTING} --save-policy", "m.csv"),
        (f"solve m.csv {SETTING} --plot", "m.csv"),
        (f"solve OCE-Tabular-v0 --set model=m.csv {SETTING} --save-policy", "m.csv"),
        (f"learn m.npz {LEARN} --save", "m.npz"),
        (f'learn OCE-Tabular-v0 --set model="m.npz" {LEARN} --save', "m.npz"),
        ("compare m.csv p.csv --gamma 0.5 --plot", "m.csv"),
        ("compare m.csv uniform p.csv --gamma 0.5 --plot", "p.csv"),
    ],
)
def test_an_input_is_kept_under_any_name(refused, line, source, link):
    link(source, "link.svg")
    Path("here").symlink_to(".")
    for name in (source, f"sub/../{source}", Path(source).resolve(), f"here/{source}", "link.svg"):
        refused(f"{line} {name}", f"same file as the input {source}")


def test_two_outputs_cannot_share_a_file(refused):
    Path("link.csv").symlink_to("x.svg")
    for name in ("x.svg", "sub/../x.svg", "link.csv"):
        refused(f"solve m.csv {SETTING} --save-policy {name} --plot x.svg", "as the output")


def test_an_output_that_cannot_be_written_is_refused_before_the_work(refused):
    os.mkfifo("pipe.svg")
    Path("loop.svg").symlink_to("loop.svg")
    Path("kept.svg").write_text("precious")
    Path("kept.svg").chmod(0o444)
    Path("locked").mkdir(0o555)
    for line in (
        f"solve m.csv {SETTING} --save-policy",
        f"solve m.csv {SETTING} --save-policy new.csv --plot",
        f"learn m.csv {LEARN} --save",
        "compare m.csv --gamma 0.5 --plot",
    ):
        refused(f"{line} pipe.svg", "not a regular file")
        refused(f"{line} loop.svg", "not a regular file")
        refused(f"{line} kept.svg", "it is read-only")
        refused(f"{line} locked/x.svg", "folder is read-only")
        refused(f"{line} nowhere/x.svg", "folder does not exist")
        refused(f"{line} sub", "it is a folder")
    refused(f"solve m.csv {SETTING} --save-policy new.csv --plot x.jpeg", "must end in")
    refused("study s.toml --out locked", "read-only")
    refused("study s.toml --out locked/a/b", "read-only")
    refused("study s.toml --out m.csv", "not a folder")
    assert Path("pipe.svg").is_fifo()


@pytest.mark.parametrize("name", ["m.csv", "m.npz"])
def test_saving_keeps_permissions_and_links(name):
    path, link, other = Path(name), Path(f"link-{name}"), blocks.lotteries([[0.25]])
    link.symlink_to(name)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    owners = path.stat().st_uid, path.stat().st_gid
    for mode in (0o600, 0o664):
        path.chmod(mode)
        other.save(link)
        assert stat.S_IMODE(path.stat().st_mode) == mode
    assert (path.stat().st_uid, path.stat().st_gid) == owners
    assert link.is_symlink()
    path.chmod(0o444)
    with pytest.raises(ValueError, match="read-only"):
        MODEL.save(link)
    assert MDP.load(path) == other


def test_a_private_file_is_private_while_it_is_written_and_a_new_one_is_ordinary():
    Path("m.csv").chmod(0o600)
    with replacing("m.csv") as scratch:
        scratch.write_text("secret")
        assert scratch.stat().st_mode & 0o077 == 0
    MODEL.save("new.csv")
    assert Path("new.csv").stat().st_mode == Path("p.csv").stat().st_mode


def test_a_study_may_share_a_folder_with_its_inputs_but_not_a_file(oce, refused):
    assert oce("study", "s.toml", "--out", ".", "--jobs", 1)[0] == 0
    assert MDP.load("m.csv") == MODEL
    for name, source in (("results.csv", "m.csv"), ("trials.csv", "s.toml")):
        for link in (os.symlink, os.link):
            Path(name).unlink()
            link(source, name)
            refused("study s.toml --out .", f"same file as the input {source}")
        Path(name).unlink()
    Path("trials.sqlite").chmod(0o444)
    refused("study s.toml --out .", "read-only")
    Path("figure.svg").unlink()
    Path("figure.svg").symlink_to("summary.json")
    refused("study --redraw --out .", "same file as the input summary.json")


def test_a_study_refuses_an_input_with_the_name_of_an_output(refused):
    MODEL.save("sub/results.csv")
    Path("sub/s.toml").write_text(STUDY + 'environments = ["results.csv"]')
    refused("study sub/s.toml --out sub", "same file as the input sub/results.csv")
    Path("summary.json").write_text(Path("s.toml").read_text())
    refused("study summary.json --out .", "same file as the input summary.json")


def test_json_has_null_for_what_is_not_finite_and_leaves_text_alone(capsys):
    texts = ["NaN", '\\"-Infinity', "\\"]
    print_json({"NaN": texts, "x": np.array([np.nan, -np.inf, np.inf, -1.0])})
    assert json.loads(capsys.readouterr().out) == {"NaN": texts, "x": [None, None, None, -1.0]}
