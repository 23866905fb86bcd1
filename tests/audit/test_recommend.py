"""The search on made-up audits whose right answer is known, and then on a real federation."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import fedaudit
from fedaudit.audit.proof_search import ProofOutcome, ProofSearch, Tuned
from fedaudit.audit.recommend import Search
from fedaudit.audit.remedies import UNCHANGED, SpecChange, remedies
from fedaudit.privacy.accounting import Releases, epsilon_of
from fedaudit.questions.results import Cell, UtilityFigure
from fedaudit.report.recommendation import result_of
from fedaudit.tasks.classification import Classification
from tests.helpers import command, tiny_spec, write_spec
from tests.report.results import arm, membership, report
from tests.test_gallery import blobs, spec_of

SPEC = tiny_spec(
    federation={"rounds": 8, "local_epochs": 1}, membership={}, policy={"max_auc": 0.6}
)


def private(epsilon):
    return SpecChange((f"ε = {epsilon}",), {}, {"name": "dp-sgd", "epsilon": epsilon}, "dp-sgd")


def searched(world, budget=1e9, observer="outsider", tables=SPEC, proven_accuracy=0.2):
    """`world` gives an audit's accuracy and whether it passes. Each audit takes a second."""
    clock, accuracy = SimpleNamespace(now=0.0), Classification.utilities["accuracy"]
    best, unchanged = (
        Tuned(private(1), proven_accuracy, accuracy, 1),
        Tuned(UNCHANGED, 0.9, accuracy),
    )

    class Imagined(Search):
        def _tune(self):
            looser = list(map(private, (16, 8, 4, 2)))
            return ProofOutcome(unchanged, best, proven_accuracy > 0.5, None, [best], looser)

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


def unbroken_up_to_8(federation, defense, seed):
    if "epsilon" in defense:
        return 0.8 - 0.2 / defense["epsilon"], defense["epsilon"] <= 8
    rounds = federation["rounds"]
    return (0.5, True) if defense else (0.5 + 0.05 * rounds, rounds <= 3)


def test_without_a_useful_proof_it_takes_the_mildest_step_of_the_cheapest_remedy():
    outcome, _, choice = searched(unbroken_up_to_8)
    assert (choice.defense["epsilon"], choice.is_proven) == (8, False)
    assert "A proof takes ε = 1, at which accuracy goes from 90.0% to 20.0%." in choice.advice
    screened = {trial.seed for trial in outcome.trials if not trial.is_full}
    assert outcome.confirmed.seed not in screened


def test_a_proof_is_chosen_and_shown_beside_the_best_that_was_not_broken():
    choice = searched(unbroken_up_to_8, proven_accuracy=0.6)[2]
    assert choice.defense["epsilon"] == 1
    proven, unbroken, *_ = (row[0] for row in choice.trade_off.rows)
    assert (proven, unbroken) == ("Best with a proof: ε = 1", "Best that was not broken: ε = 8")
    assert "read the records" in choice.advice[-1]


def test_a_proof_comes_first_when_time_is_short():
    _, seconds, choice = searched(unbroken_up_to_8, budget=2, proven_accuracy=0.6)
    assert (seconds, choice.defense["epsilon"]) == (1, 1)
    assert choice.untried == ["any change without a proof"]


def tuned(tmp_path, utility, seconds=1e9, **tables):
    """`utility` gives the accuracy of a change. Each measurement takes a second."""
    clock = SimpleNamespace(now=0.0)

    class Imagined(ProofSearch):
        def _utilities(self, change, is_whole):
            clock.now, self._chance = clock.now + 1, 0.1
            return [utility(change) if change.defense else 0.9] * 3

    spec = fedaudit.load_spec(SPEC | tables)
    return Imagined(spec, None, tmp_path, seconds, lambda _: None, lambda: clock.now).run()


def test_the_noise_is_the_least_that_proves_the_limits(tmp_path):
    def full_batches_and_a_rate_of_a_half(change):
        keys = change.federation
        share = keys["batch_size"] / change.defense["planned_size"]
        return 0.6 + 0.2 * share - abs(math.log(keys["learning_rate"] / 0.5)) / 50

    outcome = tuned(tmp_path, full_batches_and_a_rate_of_a_half)
    exact = epsilon_of(Releases(1), 1 / (2**0.5 * norm.ppf(0.6)), 1e-5)
    assert 0.97 * exact < outcome.best.epsilon < exact
    assert outcome.best.value > 0.79
    assert (outcome.is_of_use, outcome.untried, outcome.with_own_noise) == (True, [], None)
    assert [own.epsilon for own in outcome.curve].index(outcome.best.epsilon) == 1


def test_the_tuning_keeps_to_the_policy_and_says_what_it_had_no_time_for(tmp_path):
    outcome = tuned(tmp_path, lambda _: 0.3, 2, policy={"max_auc": 0.6, "max_epsilon": 0.5})
    assert (outcome.best.epsilon, outcome.is_of_use) == (0.5, False)
    assert "the clip norm" in outcome.untried


def test_no_proof_is_tuned_where_none_can_hold(tmp_path):
    outcome = tuned(tmp_path, None, unlearning={"method": "sga-ewc"})
    assert outcome.best is None
    assert "cannot be accounted" in outcome.obstacle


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
    assert choice.untried[-1] == "noise at the server"


@pytest.mark.parametrize(
    ("question", "observer", "tried"),
    [
        ("membership", "participant", ["dp-sgd", "none", "l2", "central-dp"]),
        ("membership", "server", ["dp-sgd", "none", "l2", "local-dp"]),
        ("participation", "participant", ["central-dp"]),
        ("reconstruction", "malicious-server", ["dp-sgd", "local-dp"]),
    ],
)
def test_only_what_can_help_is_tried(question, observer, tried):
    unmet = [Cell(question=question, observer=observer, verdict="fail")]
    assert [
        one.steps[0].arm for one in remedies(fedaudit.load_spec(SPEC), unmet, [private(8)])
    ] == tried


def test_it_needs_a_policy(tmp_path, capsys):
    path = write_spec(tmp_path / "spec.toml", tiny_spec(membership={}))
    status, _, errors = command(capsys, "recommend", path, "--out", tmp_path / "out")
    assert (status, "policy" in errors) == (2, True)


@pytest.mark.slow
def test_the_recommended_spec_passes_from_its_own_folder(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Search, "_tune", lambda _: ProofOutcome(obstacle="It is not looked for"))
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


@pytest.mark.slow
def test_a_site_can_deploy_the_proven_choice(tmp_path, monkeypatch):
    monkeypatch.setattr("fedaudit.audit.recommend.Search._search", lambda *_: None)
    rng = np.random.default_rng(0)
    age, days = rng.normal(size=(2, 900))
    columns = {"patient": np.arange(900) // 2, "age": age, "days": days, "ill": age + days > 0}
    pd.DataFrame(columns).to_csv(tmp_path / "stays.csv", index=False)
    data = {"source": "stays.csv", "label": "ill", "group": "patient"}
    tables = SPEC | {"data": data, "federation": {"clients": 3, "rounds": 2, "learning_rate": 0.05}}
    path = write_spec(tmp_path / "spec.toml", tables | {"membership": {"reference_models": 0}})
    choice = fedaudit.recommend(path, tmp_path / "out", budget=0.01, workers=1).recommendation
    assert choice.is_proven
    assert "against ε" in (tmp_path / "out" / "report.html").read_text()

    monkeypatch.chdir(tmp_path / "out" / "deploy")
    pd.DataFrame(columns)[:300].to_csv("stays.csv", index=False)
    names = {"fedaudit": fedaudit}
    exec(Path("README.md").read_text().split("```python")[1].split("```")[0], names)
    site, trainer = names["site"], names["trainer"]
    for _ in range(choice.federation["rounds"]):
        assert trainer.train(site.model, site.train_set, groups=site.groups) == 120
    assert trainer.spent.unit == "group"
    assert 0.59 < trainer.spent.auc_at_most <= 0.6
