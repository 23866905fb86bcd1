"""The audit of ε must expose a broken mechanism, and must not refute a sound one."""

import numpy as np
import pandas as pd
import pytest

from fedaudit.questions.epsilon.game import EpsilonGame
from tests.helpers import audit, finding, plan, tiny_spec

BROKEN = """
from dataclasses import replace

from fedaudit.defenses.central_dp import CentralDP
from fedaudit.defenses.dp_sgd import DPSGD

class TenthOfTheNoise(CentralDP):
    name = "tenth"

    def hook(self, noise_multiplier, *others):
        return super().hook(noise_multiplier / 10, *others)

class HalfTheNoise(CentralDP):
    name = "half"

    def hook(self, noise_multiplier, *others):
        return super().hook(noise_multiplier / 2, *others)

class HalfOfItsNoise(DPSGD):
    name = "halved"

    def in_training(self, training, setup):
        sound = super().in_training(training, setup)
        plans = [replace(p, noise_multiplier=p.noise_multiplier / 2) for p in sound.procedure.plans]
        return replace(sound, procedure=replace(sound.procedure, plans=tuple(plans)))

class ClipsRecords(DPSGD):
    name = "records"

    def in_training(self, training, setup):
        sound = super().in_training(training, setup)
        return replace(sound, procedure=replace(sound.procedure, unit="record"))

class OpensAnySum(DPSGD):
    name = "impatient"

    def in_training(self, training, setup):
        sound = super().in_training(training, setup)
        return replace(sound, fewest_senders=sound.fewest_senders - 1)

class ForgetsTheNoise(DPSGD):
    name = "forgetful"

    def in_training(self, training, setup):
        return DPSGD(noise_multiplier=0.0).in_training(training, setup)
"""


@pytest.fixture
def broken(tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN)
    return tmp_path / "broken.py"


def bound(arm, attack):
    return finding(arm, attack).metrics["epsilon_lower_bound"].value


@pytest.mark.slow
def test_a_planted_client_exposes_a_tenth_of_the_noise(broken):
    names = ("central-dp", f"{broken}:TenthOfTheNoise")
    report = audit(
        tiny_spec(
            federation={"rounds": 1},
            defenses=[{"name": name, "noise_multiplier": 2.0} for name in names],
            epsilon_audit={"trials": 1000},
        )
    )
    _, intact, tenth = report.arms
    assert intact.guarantee.epsilon == tenth.guarantee.epsilon
    assert 0 < bound(intact, "planted-client") < intact.guarantee.epsilon
    assert bound(tenth, "planted-client") > tenth.guarantee.epsilon
    assert (intact.verdict, tenth.verdict, report.verdict) == (None, "fail", "fail")
    assert "is false" in report.reasons[0]
    (table,) = (exhibit for exhibit in intact.exhibits if exhibit.id == "epsilon-planted")
    assert table.rows[0][-1] == "not refuted"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sound", "faulty"), [("central-dp", "HalfTheNoise"), ("dp-sgd", "HalfOfItsNoise")]
)
def test_at_an_epsilon_of_four_the_defaults_refute_missing_noise(broken, sound, faulty):
    defenses = [{"name": name, "epsilon": 4.0} for name in (sound, f"{broken}:{faulty}")]
    spec = tiny_spec(data={"limit": 1200}, defenses=defenses, epsilon_audit={})
    assert [bool(arm.refutations) for arm in audit(spec).arms] == [False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "keys"),
    [(["ClipsRecords", "HalfOfItsNoise"], {}), (["OpensAnySum"], {"shared_noise": True})],
)
def test_at_a_patients_epsilon_of_one_each_fault_is_refuted(broken, tmp_path, faults, keys):
    rng = np.random.default_rng(0)
    stays = {"x": rng.normal(size=900), "patient": np.arange(900) // 3, "y": np.arange(900) % 2}
    pd.DataFrame(stays).to_csv(tmp_path / "stays.csv", index=False)
    names = ["dp-sgd", *(f"{broken}:{fault}" for fault in faults)]
    spec = tiny_spec(
        federation={"clients": 4, "rounds": 3, "local_epochs": 1, "optimizer": "sgd"},
        defenses=[{"name": name, "epsilon": 1.0, **keys} for name in names],
        epsilon_audit={"records": 0},
    )
    spec["federation"]["secure_aggregation"] = True
    spec["data"] = {"source": str(tmp_path / "stays.csv"), "label": "y", "group": "patient"}
    _, intact, *faulty = audit(spec).arms
    assert (intact.guarantee.unit, intact.refutations) == ("group", [])
    assert all("in crowds of" in arm.refutations[-1] for arm in faulty)


@pytest.mark.slow
def test_planted_records_expose_missing_noise_whatever_the_policy_says(broken):
    names = ("dp-sgd", f"{broken}:ForgetsTheNoise")
    report = audit(
        tiny_spec(
            data={"limit": 600},
            model={"hidden": [128]},
            federation={"clients": 2, "rounds": 1, "local_epochs": 25, "batch_size": 240},
            defenses=[{"name": name, "noise_multiplier": 10.0} for name in names],
            membership={"reference_models": 2, "candidates": 100},
            policy={"max_auc": 0.99, "max_tpr_at_1pct_fpr": 1, "observers": ["outsider"]},
        )
    )
    _, intact, forgetful = report.arms
    assert intact.guarantee.unit == "record"
    assert bound(intact, "planted-records") < intact.guarantee.epsilon
    assert bound(forgetful, "planted-records") > forgetful.guarantee.epsilon
    assert finding(intact, "lira").metrics["auc"].high < 0.99
    assert (intact.verdict, report.verdict) == ("pass", "fail")


@pytest.mark.parametrize(
    ("name", "tables", "planted"),
    [
        ("central-dp", {}, []),
        ("central-dp", {"membership": {}}, ["client"]),
        ("central-dp", {"participation": {}, "epsilon_audit": {"trials": 0}}, []),
        ("global-dp", {"epsilon_audit": {}}, ["client"]),
        ("local-dp", {"membership": {}}, ["client"]),
        ("metric-privacy", {"epsilon_audit": {}}, []),
        ("dp-sgd", {"participation": {}}, ["gradient"]),
        ("dp-sgd", {"membership": {}}, ["gradient", "records"]),
    ],
)
def test_a_claim_is_tested_when_any_question_is_asked(name, tables, planted):
    spec = tiny_spec(defenses=[{"name": name, "noise_multiplier": 1.0}], **tables)
    game = EpsilonGame(plan(spec).arms[1].arm)
    assert bool(game.jobs()) == bool(planted)
    assert all(plant in line for plant, line in zip(planted, game.summary(), strict=True))
