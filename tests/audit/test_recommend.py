"""The search on made-up audits whose right answer is known, and then on a real federation."""

from types import SimpleNamespace

import numpy as np
import pytest

import fedaudit
from fedaudit.audit.recommend import Search
from fedaudit.audit.remedies import remedies
from fedaudit.questions.results import Cell, UtilityFigure
from fedaudit.report.recommendation import result_of
from tests.helpers import command, tiny_spec, write_spec
from tests.report.results import arm, membership, report
from tests.test_gallery import blobs, spec_of

SPEC = tiny_spec(
    federation={"rounds": 8, "local_epochs": 1}, membership={}, policy={"max_auc": 0.6}
)


def searched(world, budget=1e9, observer="outsider", tables=SPEC):
    """`world` gives an audit's accuracy and whether it passes. Each audit takes a second."""
    clock = SimpleNamespace(now=0.0)

    class Imagined(Search):
        def _audit(self, tables):
            clock.now += 1
            defense = next(iter(tables.get("defenses", ())), {})
            value, passes = world(tables["federation"], defense, tables["seed"])
            bounds = {"low": value - 0.02, "high": value + 0.02, "chance": 0.1}
            utility = UtilityFigure(name="accuracy", title="accuracy", value=value, **bounds)
            verdict, found = "pass" if passes else "fail", [membership(observer=observer)]
            return report(arm("none", found, value, verdict, decides=True, utility=utility))

    spec = fedaudit.load_spec(tables)
    outcome = Imagined(spec, None, None, "cpu", budget, lambda _: None, lambda: clock.now).run()
    return outcome, clock.now, result_of(outcome, spec).recommendation


def test_it_takes_the_mildest_step_of_the_cheapest_remedy():
    def world(federation, defense, seed):
        if "epsilon" in defense:
            return 0.8 - 0.2 / defense["epsilon"] - abs(defense["clip_norm"] - 3) / 100, defense[
                "epsilon"
            ] <= 8
        return (
            (0.5, True)
            if defense
            else (0.5 + 0.05 * federation["rounds"], federation["rounds"] <= 3)
        )

    outcome, _, choice = searched(world)
    assert choice.defense == {"name": "dp-sgd", "epsilon": 8.0, "clip_norm": 3.0}
    screened = {trial.seed for trial in outcome.trials if not trial.is_full}
    assert outcome.confirmed.seed not in screened


@pytest.mark.parametrize("unlucky", [1, 2])
def test_a_lucky_pass_is_not_chosen(unlucky):
    def world(federation, defense, seed):
        rounds = federation["rounds"]
        passes = rounds <= 3 or (rounds == 4 and seed != unlucky)
        return (0.15, True) if defense else (0.5 + 0.05 * rounds, passes)

    assert searched(world)[2].federation == {"rounds": 3}


def test_secure_aggregation_is_chosen_only_where_it_is_needed():
    def summed(federation, defense, seed):
        return 0.9, "secure_aggregation" in federation

    def shorter(federation, defense, seed):
        return (
            (0.15, True)
            if defense
            else (0.5 + 0.05 * federation["rounds"], federation["rounds"] <= 3)
        )

    assert searched(summed, observer="server")[2].federation == {"secure_aggregation": True}
    assert searched(shorter, observer="server")[2].federation == {"rounds": 3}


def test_a_pass_by_a_useless_model_is_no_recommendation():
    _, _, choice = searched(
        lambda federation, defense, seed: (0.2, True) if defense else (0.9, False)
    )
    assert not choice.is_found
    assert "It would take" in " ".join(choice.advice)


def test_it_stops_at_the_budget_and_says_so():
    _, seconds, choice = searched(lambda *_: (0.9, False), budget=8)
    assert seconds <= 8
    assert "ran out of time" in choice.advice[-1]


@pytest.mark.parametrize(
    ("question", "observer", "tried"),
    [
        ("membership", "participant", ["none", "l2", "dp-sgd", "central-dp"]),
        ("membership", "server", ["none", "l2", "dp-sgd", "local-dp"]),
        ("participation", "participant", ["central-dp"]),
        ("reconstruction", "malicious-server", ["dp-sgd", "local-dp"]),
    ],
)
def test_only_what_can_help_is_tried(question, observer, tried):
    unmet = [Cell(question=question, observer=observer, verdict="fail")]
    assert [one.steps[0].arm for one in remedies(fedaudit.load_spec(SPEC), unmet)] == tried


def test_it_needs_a_policy(tmp_path, capsys):
    path = write_spec(tmp_path / "spec.toml", tiny_spec(membership={}))
    status, _, errors = command(capsys, "recommend", path, "--out", tmp_path / "out")
    assert (status, "policy" in errors) == (2, True)


@pytest.mark.slow
def test_the_recommended_spec_passes_from_its_own_folder(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        "fedaudit.audit.recommend.remedies", lambda *given: [next(remedies(*given))]
    )
    data = blobs(3000, 30)
    np.savez(
        tmp_path / "d.npz",
        x=data["x"] + 2 * np.eye(4, 30, dtype="f")[data["y"]],
        y=data["y"] ^ (np.arange(3000) % 5 == 0),
    )
    policy = {"max_auc": 0.68, "max_tpr_at_1pct_fpr": 1, "observers": ["outsider"]}
    training = {"optimizer": "adam", "learning_rate": 0.01, "local_epochs": 12, "batch_size": 128}
    path = write_spec(tmp_path / "spec.toml", spec_of("d.npz", policy=policy, **training))
    out, options = tmp_path / "a" / "b", ("--workers", 1)
    assert command(capsys, "run", path, "--out", tmp_path / "before", *options)[0] == 3
    status, shown, _ = command(capsys, "recommend", path, "--out", out, *options)
    assert (status, "at the least cost" in " ".join(shown.split())) == (0, True)
    again = command(capsys, "run", out / "recommended.toml", "--out", tmp_path / "after", *options)
    assert again[0] == 0
    assert "What each change costs" in (out / "report.html").read_text()
