"""Hidden columns and sites, on a table whose columns are random, and so cannot be imputed."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import fedaudit
from fedaudit.attacks.membership.which_site import WhichSite
from fedaudit.questions.attribute.columns import columns_of
from fedaudit.questions.federations import federations_of
from fedaudit.questions.gains import Guesses
from fedaudit.questions.policy import policy_model
from tests.helpers import audit, faults_of, plan, write_spec

COUNT = 600
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.normal(size=(COUNT, 12)), columns=[f"f{n}" for n in range(12)]).assign(
    blood=RNG.choice(["Alpha", "Beta", "Gamma"], COUNT),
    tall=lambda table: np.where(table.f0 > 0, "yes", "no"),
    ill=lambda table: (table.f1 + RNG.normal(size=COUNT) > 0).astype(int),
)
FEATURES = [*TABLE.columns[:13]]


def spec_of(*columns, source=TABLE, **tables):
    return {
        "data": {"source": source, "label": "ill", "features": FEATURES},
        "federation": {"clients": 3, "rounds": 2, "learning_rate": 0.003},
        "attribute": {"columns": list(columns)},
        "policy": {},
        **tables,
    }


def found(arm, column, attack, observer):
    (finding,) = (
        f for f in arm.findings if (f.target, f.attack, f.observer) == (column, attack, observer)
    )
    return finding.metrics


@pytest.fixture(scope="module")
def report():
    return audit(spec_of("blood", "tall", "ill"))


@pytest.mark.parametrize("column", ["blood", "ill"])
@pytest.mark.slow
def test_the_server_reads_a_members_category_or_label(report, column):
    metrics = found(report.arms[0], column, "unmixing", "server")
    assert metrics["attribute_gain"].low > 0.2
    assert metrics["right_for_members"].low > metrics["imputation"].high
    assert report.verdict == "fail"
    assert [control.held for control in report.arms[0].controls] == [True, True]


@pytest.mark.slow
def test_a_non_members_random_category_is_guessed_by_chance(report):
    metrics = found(report.arms[0], "blood", "unmixing", "server")
    for name in ("right_for_non_members", "imputation"):
        assert metrics[name].value == pytest.approx(1 / 3, abs=0.09)


@pytest.mark.slow
def test_a_predictable_column_that_is_never_given_shows_no_gain(report):
    metrics = found(report.arms[0], "tall", "imputation", "outsider")
    assert metrics["imputation"].low > 0.85
    assert metrics["attribute_gain"].high == 0


@pytest.mark.slow
def test_a_report_holds_no_value_of_a_hidden_column(report):
    assert "Gamma" not in report.to_html() + report.model_dump_json()


def test_an_attack_is_shown_the_same_versions_whatever_the_true_value():
    arm = plan(spec_of("blood")).arms[0].arm
    (asked,), records = columns_of(arm), arm.recipe.population
    assert not len(asked.told.column.truth)
    features = [asked.told.records(records, np.full(len(records), v)).features() for v in range(3)]
    is_true = np.array([(own == records.features()).all(axis=1) for own in features])
    assert (is_true == (np.arange(3)[:, None] == asked.column.truth[records.rows])).all()
    assert all(len(np.unique(own[:, asked.column.inputs[0]], axis=0)) == 1 for own in features)


def test_both_questions_attack_one_training():
    both = plan(spec_of("blood", membership={})).arms[0]
    (target,) = federations_of(both.arm).targets
    for game in both.games:
        needed = {own.key for job in game.jobs() for own in (job, *job.needs())}
        assert target.key in needed or not needed


def test_a_column_that_is_not_there_is_refused_with_the_nearest_name():
    (fault,) = faults_of(spec_of("blod"))
    assert "attribute.columns" in fault
    assert "blood" in fault


def test_a_gains_interval_counts_a_patient_once():
    members = np.arange(200)[None] < 100
    alone = Guesses(members ^ (np.arange(200) % 4 == 0), members, members | True, np.arange(200))
    arrays = {name: np.repeat(array, 5, axis=-1) for name, array in vars(alone).items()}
    assert alone.gain().value == 0.75 - 0.25
    assert replace(alone, **arrays).gain().low == pytest.approx(alone.gain().low)


def test_the_limit_on_the_site_gain_follows_that_on_the_auc():
    policy = policy_model()
    assert policy(max_auc=0.6).limits("membership")["site_gain"] == 0.2
    assert policy(max_auc=0.6, max_site_gain=0.05).limits("membership")["site_gain"] == 0.05
    assert "site_gain" not in policy(max_auc=1).limits("membership")


@pytest.mark.parametrize(("secure", "learns"), [(False, True), (False, False), (True, True)])
def test_the_site_of_a_member_is_named_only_from_single_updates(secure, learns):
    spec = spec_of("blood", membership={})
    spec["federation"] |= {"secure_aggregation": secure, "learning_rate": 0.003 * learns}
    federations = replace(federations_of(plan(spec).arms[0].arm), attacks=(WhichSite(),))
    assert bool(federations.placed) != secure
    for assignment in federations.placed:
        (target,) = federations.targets
        is_right = (
            target.run([], "cpu")[assignment.prefix(0) + "site"] == target.candidate_set.holders
        )
        assert is_right[~target.mask].mean() == pytest.approx(1 / 3, abs=0.09)
        assert (is_right[target.mask].mean() > 0.7) == learns


def test_among_many_sites_a_members_site_is_named_within_a_sample_of_them():
    images = {"source": "digits", "test_fraction": 0.1}
    spec = {"data": images, "federation": {"clients": 100, "rounds": 1}, "membership": {}}
    federations = replace(federations_of(plan(spec).arms[0].arm), attacks=(WhichSite(),))
    (assignment,), (target,) = federations.placed, federations.targets
    guesses, holders = (
        target.run([], "cpu")[assignment.prefix(0) + "site"],
        target.candidate_set.holders,
    )
    is_asked = ~np.isnan(guesses)
    assert len({*guesses[is_asked], *holders[is_asked]}) <= 40
    assert (guesses == holders)[is_asked & target.mask].mean() > 0.5
    assert (guesses == holders)[is_asked & ~target.mask].mean() < 0.12


@pytest.mark.slow
def test_a_finished_model_with_a_known_start_gives_away_members_and_columns(tmp_path):
    TABLE.assign(part=["train", "test"] * (COUNT // 2)).to_csv(tmp_path / "table.csv", index=False)
    spec = spec_of("blood", source=str(tmp_path / "table.csv"), membership={"reference_models": 0})
    spec["data"]["split"] = "part"
    arm = plan(spec | {"policy": None}).arms[0].arm
    everybody = arm.source.federations(candidates=0).targets.targets[0]
    network = arm.recipe.network(everybody.seed, "cpu")
    final = torch.tensor(everybody.run([], "cpu")["models"][0])
    for name, weights in (("start", network.initial), ("final", final)):
        save_file(network.layout.unpack(weights), tmp_path / f"{name}.safetensors")
    path = write_spec(tmp_path / "spec.toml", spec | {"model": {"weights": "start.safetensors"}})
    (result,) = fedaudit.audit_finished_model(tmp_path / "final.safetensors", path, workers=1).arms
    assert found(result, None, "unmixing", "outsider")["auc"].low > 0.7
    assert found(result, "blood", "unmixing", "outsider")["attribute_gain"].low > 0.1


@pytest.mark.slow
def test_a_proof_settles_both_gains():
    spec = spec_of("blood", membership={"reference_models": 2}, policy={"max_auc": 0.6})
    spec["defenses"] = [{"name": "dp-sgd", "epsilon": 0.3}]
    open_, private = audit(spec).arms
    assert found(open_, None, "unmixing", "server")["site_gain"].low > 0.3
    assert all(cell.rests_on_proof for cell in private.cells)
