from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedaudit import InputError, load_spec
from fedaudit.audit.spec import Spec, spec_model
from fedaudit.audit.sweep import arm_specs
from fedaudit.support.documents import tables_of
from tests.helpers import faults_of, plan, tiny_spec

STORED = Path(__file__).with_name("spec_v1.toml")
NOISE = {"name": "central-dp", "clip_norm": 1.0, "noise_multiplier": 1.0}


def test_a_stored_spec_of_version_1_gives_its_arms():
    arms = [(arm.stack.name, *arm.swept.values()) for arm in arm_specs(load_spec(STORED))]
    assert arms == [
        (name, aggregator, *noise)
        for aggregator in ("fedavg", "fedyogi")
        for name, *noise in (["none"], ["central-dp", 0.5], ["central-dp", 1], ["baselines"])
    ]
    planned = plan(STORED).arms
    assert [arm.decides for arm in planned] == [False, True, True, False] * 2
    assert planned[5].arm.spec.federation.aggregator == "fedyogi"
    assert planned[5].arm.defenses[0].noise_multiplier == 0.5
    assert [defense.name for defense in planned[3].arm.defenses] == ["l2", "confidence-clipping"]


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ({"federation": {"round": 3}}, "federation.round: there is no such key. Use 'rounds'"),
        ({"model": {"rounds": 3}}, "model.rounds: there is no such key. Move it to [federation]"),
        ({"model": {"seed": 3}}, "model.seed: there is no such key. Move it to the top"),
        ({"defences": []}, "defences: there is no such key. Use 'defenses'"),
        ({"federation": {"rounds": 0}}, "federation.rounds: it is 0. Give at least 1."),
        ({"federation": {"rounds": "3"}}, "federation.rounds: it is '3'. Give a whole number"),
        ({"federation": {"rounds": True}}, "federation.rounds: it is true. Give a whole number"),
        ({"model": {"hidden": [4, -1]}}, "model.hidden[1]: it is -1. Give at least 1."),
        (
            {"federation": {"aggregator": "FedAvg"}},
            "federation.aggregator: it is 'FedAvg'. Use 'fedavg'",
        ),
        ({"federation": {"learning_rate": float("nan")}}, "federation.learning_rate: it is nan."),
        (
            {"federation": {"class_weights": "even"}},
            "federation.class_weights: it is 'even'. Give 'bal",
        ),
        (
            {"federation": {"class_weights": [1.0]}},
            "federation.class_weights: it has 1 number, for 10",
        ),
        ({"federation": {"partition": "table"}}, "federation: counts is missing. Give a row"),
        ({"federation": {"clients": 1, "topology": "ring"}}, "federation.topology: one client"),
        (
            {"defenses": [{"name": "central_dp"}]},
            "defenses[0].name: there is no defence 'central_dp'. Use 'central-dp'",
        ),
        (
            {"defenses": [NOISE | {"clip": 1}]},
            "defenses[0].clip: there is no such key. Use 'clip_norm'",
        ),
        ({"defenses": [NOISE | {"also": ["l2"]}]}, "defenses[0].also: it is not a list of tables"),
        (
            {"membership": {"skip": ["lyra"]}},
            "membership.skip: there is no attack 'lyra'. Use 'lira'",
        ),
        ({"policy": {}}, "policy: it applies to nothing"),
        ({"membership": {}, "policy": {"max_tpr_at_1pct_fpr": 1}}, "policy: it applies to nothing"),
        (
            {"membership": {}, "policy": {"max_asr_over_prior": 0.1}},
            "policy.max_asr_over_prior: it limits",
        ),
        ({"membership": {}, "policy": {"arm": "dp"}}, "policy.arm: no arm is 'dp'"),
        (
            {"membership": {}, "policy": {"max_auc": 0.4}},
            "policy.max_auc: it is 0.4. Give more than 0.5",
        ),
        (
            {
                "membership": {},
                "federation": {"topology": "ring"},
                "policy": {"observers": ["server"]},
            },
            "policy: it applies to nothing",
        ),
        (
            {"sweep": {"rounds": [1]}},
            "sweep.\"rounds\": it is no key that this spec can sweep. Use 'federation.rounds'",
        ),
        ({"sweep": {"federation.rounds": [1, 0]}}, "federation.rounds: it is 0."),
        (
            {"sweep": {"federation.rounds": [1, 1]}},
            'sweep."federation.rounds": it lists a value twice',
        ),
        ({"sweep": {"federation.rounds": 2}}, "sweep.federation.rounds: it is 2. Give a list"),
        (
            {"sweep": {"seed": list(range(40)), "repeats": list(range(1, 41))}},
            "sweep: it makes 1,600 arms",
        ),
        ({"spec_version": 2}, "spec_version: it is 2, and this fedaudit reads version 1. Upgrade"),
    ],
)
def test_a_fault_names_the_place_the_cause_and_the_remedy(tables, expected):
    (fault,) = faults_of(tiny_spec(**tables))
    assert fault.startswith(expected)


def test_faults_in_spec_defences_and_data_come_at_once():
    spec = tiny_spec(data={"source": "absent.npz"}, federation={"rounds": 0, "epochs": 1})
    faults = faults_of(spec | {"defenses": [{"name": "dp"}, NOISE | {"clip_norm": -1}]})
    places = {fault.split(":")[0].rpartition("/")[2] for fault in faults}
    assert places >= {"federation.rounds", "federation.epochs", "defenses[0].name"}
    assert "defenses[1].clip_norm" in places
    assert any("absent.npz" in fault for fault in faults)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("# café\n" + text).encode("cp1252"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace('"federation.aggregator"', "federation.aggregator").encode(),
    ],
)
def test_a_spec_reads_the_same_however_it_was_saved(tmp_path, save):
    (tmp_path / "spec.toml").write_bytes(save(STORED.read_text()))
    assert load_spec(tmp_path / "spec.toml").model_dump() == load_spec(STORED).model_dump()


def test_a_backslash_in_a_path_is_never_taken_for_an_escape(tmp_path):
    (tmp_path / "spec.toml").write_text("[data]\n" + r"source = 'data\train\new'")
    assert load_spec(tmp_path / "spec.toml").data.source == r"data\train\new"
    (tmp_path / "spec.toml").write_text("[data]\n" + r'source = "data\train\new"')
    with pytest.raises(InputError, match=r"data\.source: .*forward slashes"):
        load_spec(tmp_path / "spec.toml")


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("source = “digits”", "curly quotes"),
        ("test_fraction = 0,2", "decimal point"),
        ("standardize = TRUE", "true or false"),
        (r'source = "C:\data"', "forward slashes"),
    ],
)
def test_broken_toml_is_refused_with_its_line(tmp_path, line, remedy):
    (tmp_path / "spec.toml").write_text(f"[data]\n{line}\n", encoding="utf-8")
    with pytest.raises(InputError, match=f"line 2: .*{remedy}"):
        load_spec(tmp_path / "spec.toml")


VALUES = st.recursive(
    st.booleans()
    | st.integers(-2, 5)
    | st.floats()
    | st.sampled_from(["", "l2", "ring", "a.py:b"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["name", "also", "seed", "federation.rounds"]), inner)
    ),
    max_leaves=4,
)
KEYS = [(name,) for name in spec_model(Spec).model_fields]
KEYS += [
    (name, key) for name, table in tables_of(spec_model(Spec)).items() for key in table.model_fields
]


@given(
    st.lists(
        st.tuples(st.sampled_from(KEYS[: len(spec_model(Spec).model_fields)] * 6 + KEYS), VALUES),
        max_size=3,
    )
)
def test_any_document_is_a_spec_or_a_clear_refusal(changes):
    document = tiny_spec()
    for (*tables, key), value in changes:
        table = document.setdefault(tables[0], {}) if tables else document
        if isinstance(table, dict):
            table[key] = value
    try:
        outcome = [load_spec(document).data.source]
    except InputError as error:
        outcome = [part for f in error.faults for part in (f.place, f.cause, f.remedy)]
    assert outcome
    assert all(outcome)
