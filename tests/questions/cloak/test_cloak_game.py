import base64
import io

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import zoom
from scipy.special import softmax
from sklearn.datasets import load_digits

from fedaudit.defenses.augmixcloak.defense import AugMixCloak
from fedaudit.defenses.confidence_clipping import ConfidenceClipping
from fedaudit.questions.cloak.trials import Outcome
from fedaudit.questions.cloak.tuning import choose
from fedaudit.support.estimate import Estimate
from tests.helpers import auc, audit, faults_of, finding, tiny_spec

pytestmark = pytest.mark.slow

GATES = [{"name": "augmixcloak", "label": g, "gate": g} for g in ("exact", "radius", "always")]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Digits of 32 × 32 pixels, a third of them mislabelled, so that a small model leaks."""
    digits, rng = load_digits(), np.random.default_rng(0)
    pixels = zoom(digits.images[:500] * 15, (1, 4, 4), order=1).astype(np.uint8)
    labels = np.where(rng.random(500) < 0.3, rng.integers(0, 10, 500), digits.target[:500])
    path = tmp_path_factory.mktemp("images") / "digits.npz"
    np.savez(path, x=pixels, y=labels)
    return str(path)


def spec(images, defenses, **tables):
    federation = {"rounds": 3, "local_epochs": 15, "learning_rate": 0.003}
    return tiny_spec(
        data={"source": images, "limit": 500},
        model={"hidden": [32]},
        federation=federation | tables.pop("federation", {}),
        membership={"reference_models": 4},
        defenses=defenses,
        **tables,
    )


@pytest.fixture(scope="module")
def arms(images):
    policy = {"max_auc": 0.85, "max_tpr_at_1pct_fpr": 1, "observers": ["outsider"]}
    return {arm.defense: arm for arm in audit(spec(images, GATES, policy=policy)).arms}


def exhibit(arm, name):
    (found,) = (each for each in arm.exhibits if each.id == name)
    return found


def fires(arm):
    return [row[1].value for row in exhibit(arm, "cloak-gate").rows]


@pytest.mark.parametrize("gate", ["exact", "radius"])
def test_two_queries_turn_a_gate_into_an_oracle_and_the_verdict_rests_on_it(arms, gate):
    assert auc(arms[gate], "two-query").low > 0.9
    assert arms[gate].verdict == "fail"
    assert any("two-query" in reason for reason in arms[gate].reasons)


def test_evading_the_hash_restores_the_undefended_leak(arms):
    bare = auc(arms["none"], "lira")
    assert bare.low > 0.55
    assert auc(arms["exact"], "hash-evasion").value == pytest.approx(bare.value, abs=0.03)


def test_a_wider_gate_takes_a_larger_change(arms):
    exact, radius = (
        finding(arms[gate], "hash-evasion").details["mean_rms_change_in_grey_levels"]
        for gate in ("exact", "radius")
    )
    assert 0 < exact < radius < 10


def test_a_gate_without_a_list_is_no_oracle(arms):
    assert auc(arms["always"], "two-query").high < 0.75
    assert not any("hash list" in warning for warning in arms["always"].warnings)


def test_how_often_each_gate_fires(arms):
    (exact, radius, always) = (fires(arms[gate["label"]]) for gate in GATES)
    assert exact[0] == radius[0] == always[0] == always[1] == 1
    assert exact[1] < 0.02
    assert exact[1] < radius[1] < 1


def test_whoever_holds_the_weights_bypasses_it(arms):
    assert auc(arms["always"], "lira", "participant") == auc(arms["none"], "lira")
    assert any("bypass" in warning for warning in arms["always"].warnings)


def test_the_papers_attacker_calibrates_on_an_undefended_federation(arms):
    metrics = finding(arms["exact"], "entropy", "outsider").metrics
    assert metrics["f1_unaware"].value < metrics["f1"].value


def test_a_report_holds_images_only_on_request(images, arms):
    assert "cloak-picture" not in {each.id for each in arms["exact"].exhibits}
    arm = audit(spec(images, [GATES[0] | {"picture": True}])).arms[1]
    picture = Image.open(io.BytesIO(base64.b64decode(exhibit(arm, "cloak-picture").png_base64)))
    assert np.asarray(picture).std() > 20
    assert any("Share it as data" in warning for warning in arm.warnings)


def test_on_a_ring_only_neighbours_know_a_record(images):
    ring = {"topology": "ring", "clients": 5, "local_epochs": 2}
    members, _, of_a_stranger = fires(audit(spec(images, GATES[:1], federation=ring)).arms[1])
    assert members == 1
    assert of_a_stranger < 0.02


def test_the_tuner_reports_both_sides_and_audits_what_it_chose(images):
    arm = audit(spec(images, [{"name": "augmixcloak", "tune": True}])).arms[1]
    search, table = exhibit(arm, "cloak-search"), exhibit(arm, "cloak-tuning")
    (chosen,) = (series for series in search.series if series.marked)
    assert chosen.name == f"alpha {arm.defense_settings[0]['alpha']:g}"
    _, calibration, others = next(row for row in table.rows if row[0].startswith("Distance"))
    assert calibration == pytest.approx(chosen.y[chosen.marked[0]])
    assert calibration <= search.series[0].y[0]
    assert others != calibration


def test_the_tuner_keeps_to_its_limit_on_lost_accuracy():
    def outcome(figure, loss):
        return Outcome({"lira": Estimate(figure, None, None)}, Estimate(loss, None, None))

    outcomes = [outcome(0.7, 0), outcome(0.5, 0.2), outcome(0.6, 0.01), outcome(0.2, 0)]
    assert choose(outcomes, AugMixCloak(tune=True, aim="auc", max_accuracy_loss=0.02)) == 2
    assert choose(outcomes, AugMixCloak(tune=True, aim="auc", max_accuracy_loss=0.5)) == 1


def test_a_table_cannot_be_cloaked(tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "rows.npz", x=rng.random((300, 5)), y=rng.integers(0, 2, 300))
    (fault,) = faults_of(tiny_spec(data={"source": str(tmp_path / "rows.npz")}, defenses=GATES[:1]))
    assert "works on images" in fault


def test_confidence_clipping_keeps_the_class_and_hides_the_confidence():
    chances = np.array([[0.99, 0.009, 0.001], [0.02, 0.08, 0.9], [0.5, 0.3, 0.2]])
    served = ConfidenceClipping(max_confidence=0.8).at_query(np.log, None)(chances)
    expected = np.array([[0.8, 0.1, 0.1], [0.1, 0.1, 0.8], [0.5, 0.3, 0.2]])
    assert softmax(served, axis=1) == pytest.approx(expected)


def test_weight_decay_lowers_the_leak(images):
    bare, decayed = audit(spec(images, [{"name": "l2", "weight_decay": 0.1}])).arms
    assert auc(decayed, "loss").value < auc(bare, "loss").value - 0.02


@pytest.mark.parametrize(("topology", "reader"), [("server", "server"), ("ring", "participant")])
def test_a_hash_list_fails_the_policy_even_if_the_answers_say_little(images, topology, reader):
    stack = GATES[0] | {"also": [{"name": "confidence-clipping", "max_confidence": 0.15}]}
    tables = {"federation": {"topology": topology, "local_epochs": 2}, "policy": {"max_auc": 0.8}}
    arm = audit(spec(images, [stack], **tables)).arms[1]
    assert auc(arm, "hash-list", reader).value > 0.99
    assert {cell.observer: cell.verdict for cell in arm.cells}[reader] == "fail"


def test_a_gate_with_a_list_keeps_participation_from_a_pass():
    asked = {"target": 0, "trials": 2, "calibration_trials": 2}
    _, exact, always = audit(tiny_spec(defenses=GATES[::2], participation=asked)).arms
    assert ["two-query" in gap for gap in exact.gaps] == [True]
    assert always.gaps == []
