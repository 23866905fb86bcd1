import json
import subprocess
import sys

import pytest
import typer.main

import fedaudit
from fedaudit.cli.app import app
from fedaudit.cli.run import DEMO_SPEC
from tests.helpers import command, tiny_spec, write_spec

LEAKY = {"rounds": 4, "local_epochs": 15, "learning_rate": 0.02}
LOOSE = {"max_auc": 0.99, "max_tpr_at_1pct_fpr": 1}


def run(capsys, folder, **tables):
    spec = write_spec(folder / "spec.toml", tiny_spec(**tables))
    return command(capsys, "run", spec, "--out", folder / "out", "--workers", 1)


@pytest.mark.parametrize(
    ("policy", "status", "verdict"),
    [(None, 0, None), (LOOSE, 0, "pass"), ({"max_auc": 0.51}, 3, "fail"), ({}, 4, "inconclusive")],
)
def test_the_exit_status_is_the_verdict(capsys, tmp_path, policy, status, verdict):
    tables = {"federation": LEAKY, "membership": {"reference_models": 4}}
    tables |= {} if policy is None else {"policy": policy | {"observers": ["outsider"]}}
    assert run(capsys, tmp_path, **tables)[0] == status
    assert json.loads((tmp_path / "out" / "report.json").read_text())["verdict"] == verdict
    assert {"report.html", "findings.csv"} <= {path.name for path in (tmp_path / "out").iterdir()}


def test_with_no_question_a_sweep_gives_accuracy_alone(capsys, tmp_path):
    assert run(capsys, tmp_path, sweep={"federation.rounds": [1, 8]})[0] == 0
    short, long = json.loads((tmp_path / "out" / "report.json").read_text())["arms"]
    assert (long["settings"], long["findings"]) == ({"federation.rounds": 8}, [])
    assert short["accuracy"]["high"] < long["accuracy"]["value"]


def test_bad_input_and_an_interruption_leave_the_earlier_report_whole(
    capsys, tmp_path, monkeypatch
):
    def contents():
        return {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}

    def interrupt(*_):
        raise KeyboardInterrupt

    run(capsys, tmp_path)
    earlier = contents()
    status, _, errors = run(capsys, tmp_path, federation={"rounds": 0}, model={"\x1b[2J[red]": 1})
    assert status == 2
    assert errors.count("error: ") == 2
    assert "\x1b" not in errors
    assert "[red]" in errors
    monkeypatch.setattr("fedaudit.federation.simulator.Simulator.train", interrupt)
    assert run(capsys, tmp_path, seed=77)[0] == 130
    assert contents() == earlier


@pytest.mark.parametrize("name", ["run", "check", "scores", "init"])
def test_a_missing_file_is_bad_input(capsys, tmp_path, name):
    out = ["--out", tmp_path / "out"] if name in ("run", "init") else []
    status, _, errors = command(capsys, name, tmp_path / "absent.csv", *out)
    assert status == 2
    assert "absent.csv" in errors
    assert not (tmp_path / "out").exists()


def test_check_shows_the_plan_and_the_guarantees(capsys, tmp_path):
    noise = {"name": "central-dp", "clip_norm": 1.0, "noise_multiplier": 2.0}
    spec = write_spec(tmp_path / "spec.toml", tiny_spec(membership={}, defenses=[noise]))
    status, out, _ = command(capsys, "check", spec)
    assert status == 0
    for expected in ("240 records tossed", "central-dp: ε", "none: no guarantee", "Estimated time"):
        assert expected in out


def test_scores_prints_one_metrics_object(capsys, tmp_path):
    (tmp_path / "scores.csv").write_text("score,member\n9,1\n9,0\n5,1\n5,0\n")
    status, out, _ = command(capsys, "scores", tmp_path / "scores.csv", "--json")
    metrics = json.loads(out)
    assert (status, metrics["auc"]["value"]) == (0, 0.5)
    assert metrics["tpr_at_0.1pct_fpr"] == {"value": None, "low": None, "high": None, "needs": 1000}


def test_scores_that_run_the_other_way_are_called_a_leak(capsys, tmp_path):
    rows = "".join(f"{index},{int(index < 20)}\n" for index in range(40))
    (tmp_path / "scores.csv").write_text(f"score,member\n{rows}")
    assert "a leak, with the sign turned" in command(capsys, "scores", tmp_path / "scores.csv")[1]


def test_help_imports_nothing_heavy():
    program = (
        "import atexit, sys; from fedaudit.cli.app import main\n"
        "atexit.register(lambda: print({'torch', 'numpy', 'pydantic'} & set(sys.modules)))\n"
        "main(['--help'])"
    )
    out = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert "demo" in out
    assert out.endswith("set()\n")


def test_every_public_name_loads():
    assert all(getattr(fedaudit, name) for name in fedaudit.__all__)


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_each_command_has_help_and_refuses_a_wrong_call(capsys, name):
    status, out, _ = command(capsys, name, "--help")
    assert (status, out.startswith("Usage:")) == (0, True)
    assert command(capsys, name, "--no-such-option")[0] == 2
    if name not in ("demo", "cache"):
        status, _, errors = command(capsys, name)
        assert (status, "Missing argument" in errors) == (2, True)


def test_a_missing_option_is_named(capsys):
    status, _, errors = command(capsys, "run", DEMO_SPEC)
    assert (status, "Missing option '--out'" in errors) == (2, True)
