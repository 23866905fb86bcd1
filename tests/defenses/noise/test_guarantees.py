"""Which arm has an ε, which has none, and which makes no sense."""

import math
from dataclasses import replace

import pytest

from fedaudit.defenses.central_dp import CentralDP
from fedaudit.defenses.dp.adaptive import AdaptiveClipping
from fedaudit.defenses.dp_sgd import DPSGD
from fedaudit.defenses.global_dp import GlobalDP
from fedaudit.defenses.metric_privacy import MetricPrivacy
from fedaudit.federation.defense import Defense
from fedaudit.federation.guarantee import NoGuarantee
from fedaudit.privacy.accounting import Releases, epsilon_of
from fedaudit.questions.guarantees import arm_guarantees, defense_exhibits, stack_guarantees
from tests.defenses.noise.support import setup_of
from tests.helpers import command, faults_of, plan, tiny_spec, write_spec

Z = {"noise_multiplier": 1.0}
POISSON = {"client_fraction": 0.25, "client_sampling": "poisson"}


def of_arm(defense, **tables):
    return arm_guarantees(plan(tiny_spec(defenses=[defense], **tables)).arms[1].arm)


@pytest.mark.parametrize("kind", [GlobalDP, CentralDP])
def test_replacing_comes_first_and_zeroing_beside_it(kind):
    replacing, zeroing = kind(**Z).guarantees(setup_of())
    assert str(replacing) == (
        "ε = 10 at δ = 1e-05 for replacing one client, against the outsider and the participant"
    )
    assert (zeroing.relation, zeroing.epsilon) == ("zero-out", pytest.approx(4.377, abs=0.001))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"sizes": (700, 100, 100, 100)}, "0.7 C, where the noise is made for 0.25 C"),
        ({"aggregator": "fedmedian"}, "median"),
        ({"aggregator": "fedadam"}, "after fedadam"),
        ({"aggregator": "fedyogi"}, "after fedyogi"),
        ({"aggregator": "fedavgm"}, "momentum"),
        ({"aggregator": "fedopt", "server_learning_rate": 2.0}, "learning rate"),
        (POISSON, "Poisson"),
    ],
)
def test_global_dp_has_no_epsilon_where_its_sensitivity_is_wrong(keys, said):
    assert said in GlobalDP(**Z).guarantees(setup_of(**keys)).reason


def test_a_client_that_is_one_record_short_is_paid_for():
    even, uneven = (GlobalDP(**Z).guarantees(setup_of(s))[0] for s in ((9, 9, 9), (10, 9, 9)))
    assert uneven.epsilon >= epsilon_of(Releases(1, replaced=True), 28 / 30, 1e-5) > even.epsilon


@pytest.mark.parametrize("kind", [GlobalDP, CentralDP, DPSGD])
@pytest.mark.parametrize("noise", [0.0, 1e-300])
def test_no_noise_is_no_guarantee(kind, noise):
    assert "no noise" in kind(noise_multiplier=noise).guarantees(setup_of()).reason
    assert not kind(noise_multiplier=noise).exhibits(setup_of())


def test_only_secret_poisson_sampling_of_clients_lowers_epsilon():
    def epsilon(defense, **federation):
        return defense.guarantees(setup_of(rounds=20, **federation))[0].epsilon

    plain, secret = CentralDP(**Z), CentralDP(secret_sampling=True, **Z)
    assert epsilon(plain) == epsilon(plain, client_fraction=0.25) == epsilon(plain, **POISSON)
    assert epsilon(secret, **POISSON) < epsilon(plain) / 3
    assert epsilon(DPSGD(**Z), **POISSON) == epsilon(DPSGD(**Z))


def test_a_target_epsilon_is_for_replacing():
    assert 1.99 < CentralDP(epsilon=2.0).guarantees(setup_of(rounds=7))[0].epsilon <= 2


def test_the_metric_curve_is_a_gaussian_mechanism_up_to_the_replacing_epsilon():
    defense, setup = CentralDP(clip_norm=5.0, noise_multiplier=2.0), setup_of(rounds=9)
    (curve,) = defense.exhibits(setup)[0].series
    sigma = 2 * 5 / 4
    expected = [epsilon_of(Releases(9), sigma / (r / 4), 1e-5) for r in curve.x]
    assert curve.y == pytest.approx(expected)
    assert (curve.x[-1], curve.y[-1]) == pytest.approx((10, defense.guarantees(setup)[0].epsilon))
    (adaptive,) = defense.model_copy(update={"adaptive": True}).exhibits(setup)[0].series
    assert adaptive.y[0] > epsilon_of(Releases(9), 4.0, 1e-5) > 100 * curve.y[0]
    assert adaptive.y[-1] == pytest.approx(curve.y[-1])


class OwnLoop(Defense):
    name = "own-loop"

    def in_training(self, training, setup):
        return replace(training, procedure=lambda network, training, task: task.start)


@pytest.mark.parametrize(
    ("stack", "units"),
    [
        ([DPSGD(**Z), CentralDP(**Z)], ["record", "record", "client", "client"]),
        ([MetricPrivacy(**Z), DPSGD(**Z)], ["record", "record"]),
        ([CentralDP(**Z), OwnLoop()], ["client", "client"]),
        ([CentralDP(**Z), MetricPrivacy(**Z)], None),
        ([CentralDP(**Z), GlobalDP(**Z)], None),
        ([DPSGD(**Z), OwnLoop()], None),
    ],
)
def test_what_survives_a_stack(stack, units):
    claims = stack_guarantees(stack, setup_of())
    assert "voids" in claims.reason if units is None else [c.unit for c in claims] == units


def test_a_hash_list_voids_dp_sgd_and_weight_decay_does_not():
    private = {"name": "dp-sgd", **Z}
    assert "augmixcloak reads" in of_arm(private | {"also": [{"name": "augmixcloak"}]}).reason
    assert of_arm(private | {"also": [{"name": "l2", "weight_decay": 0.1}]}) == of_arm(private)


@pytest.mark.parametrize("declared", ["", "reads_records = False"])
def test_a_query_defence_of_ones_own_has_to_say_that_it_reads_no_record(tmp_path, declared):
    (tmp_path / "own.py").write_text(
        "from fedaudit import Defense\n"
        f"class Own(Defense):\n    name = 'own'\n    {declared}\n"
        "    def at_query(self, query, host): return query\n"
    )
    claims = of_arm({"name": "central-dp", "also": [{"name": f"{tmp_path}/own.py:Own"}], **Z})
    assert isinstance(claims, NoGuarantee) == (not declared)


def test_class_weights_counted_on_the_records_void_only_the_records_epsilon():
    setup = setup_of(class_weights="balanced")
    assert "class weights" in DPSGD(**Z).guarantees(setup).reason
    assert CentralDP(**Z).guarantees(setup) == CentralDP(**Z).guarantees(setup_of())


def test_retraining_is_accounted_and_other_unlearning_is_not():
    defense = {"name": "central-dp", "epsilon": 3.0}
    noise = CentralDP(epsilon=3.0).noise(Releases(2, replaced=True))
    retrain = {"method": "retrain"}
    twice = of_arm(defense, unlearning=retrain)[0]
    assert twice.epsilon == epsilon_of(Releases(4, replaced=True), noise, 1e-5)
    assert "sga-ewc" in of_arm(defense, unlearning={"method": "sga-ewc"}).reason
    assert isinstance(of_arm({"name": "global-dp", **Z}, unlearning=retrain), NoGuarantee)


def test_check_says_that_the_papers_epsilon_means_nothing(tmp_path, capsys):
    defenses = [{"name": n, "noise_multiplier": 0.01} for n in ("global-dp", "metric-privacy")]
    spec = tiny_spec(federation={"rounds": 20}, defenses=defenses)
    status, out, _ = command(capsys, "check", write_spec(tmp_path / "spec.toml", spec))
    said = " ".join(out.split())
    assert status == 0
    assert "ε = 102,000 at δ = 1e-05 for zeroing one client" in said
    assert "means nothing" in said
    assert "depends on the private updates" in said


@pytest.mark.parametrize("key", ["clip_norm", "noise_multiplier", "delta"])
@pytest.mark.parametrize("value", [math.nan, -1.0, math.inf])
def test_a_number_that_is_none_is_refused_by_name(key, value):
    defenses = [{"name": name, **Z, key: value} for name in ("global-dp", "central-dp", "dp-sgd")]
    faults = faults_of(tiny_spec(defenses=defenses))
    assert [fault.split(":")[0] for fault in faults] == [f"defenses[{i}].{key}" for i in range(3)]


@pytest.mark.parametrize(
    ("defense", "federation", "said"),
    [
        ({"name": "central-dp", **Z}, {"topology": "ring"}, "has none"),
        ({"name": "global-dp", **Z}, {"topology": "full"}, "has none"),
        ({"name": "metric-privacy", **Z}, {"topology": "star"}, "has none"),
        ({"name": "central-dp", **Z}, {"aggregator": "fedmedian"}, "median"),
        ({"name": "central-dp", "epsilon": 1e-6}, {}, "cannot be reached"),
        ({"name": "dp-sgd", "epsilon": 1e-6}, {}, "cannot be reached"),
        ({"name": "central-dp", "secret_sampling": True, **Z}, {}, "poisson"),
        ({"name": "central-dp", "epsilon": 1.0, **Z}, {}, "Keep one"),
        ({"name": "dp-sgd"}, {}, "noise_multiplier or epsilon"),
    ],
)
def test_a_senseless_setting_exits_with_2_and_says_why(tmp_path, capsys, defense, federation, said):
    spec = write_spec(tmp_path / "spec.toml", tiny_spec(federation=federation, defenses=[defense]))
    status, _, error = command(capsys, "check", spec)
    assert status == 2
    assert said in " ".join(error.split())


@pytest.mark.parametrize(
    ("also", "tables", "is_drawn"),
    [
        ([], {}, True),
        ([{"name": "l2"}], {}, True),
        ([{"name": "augmixcloak"}], {}, False),
        ([], {"unlearning": {"method": "federaser"}}, False),
        ([], {"unlearning": {"method": "retrain"}}, False),
    ],
)
def test_the_metric_curve_is_drawn_only_where_its_epsilon_holds(also, tables, is_drawn):
    arm = (
        plan(tiny_spec(defenses=[{"name": "central-dp", **Z, "also": also}], **tables)).arms[1].arm
    )
    assert bool(list(defense_exhibits(arm))) == is_drawn


def test_under_adaptive_clipping_an_update_of_zeros_turns_the_count_too():
    defense = CentralDP(**Z, adaptive=True)
    split = AdaptiveClipping(0.5, 0.2, 1.0, clients=10)
    shift = math.hypot(1 / split.update_noise, 1 / split.count_noise)
    _, zeroing = defense.spent(1.0, 20)
    assert zeroing.epsilon == pytest.approx(epsilon_of(Releases(20), 1 / shift, 1e-5))


def test_check_says_what_the_epsilon_of_global_dp_rests_on(tmp_path, capsys):
    spec = write_spec(tmp_path / "spec.toml", tiny_spec(defenses=[{"name": "global-dp", **Z}]))
    said = " ".join(command(capsys, "check", spec, "--workers", 1)[1].split())
    assert "The server is trusted" in said
    assert "only while all clients report equal numbers" in said
