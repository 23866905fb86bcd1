import numpy as np
import pandas as pd
import pytest

from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.share import export_share
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.runner import Runner
from fedaudit.questions.federations import federations_of
from fedaudit.questions.membership.game import MembershipGame
from fedaudit.site.opening import plan_site
from fedaudit.site.spec import load_site_spec
from fedaudit.support.errors import InputError
from tests.helpers import auc, command, finding, plan, tiny_spec, write_spec
from tests.site.sites import LOOSE, RIGHT, audit_at, mean, open_site, site_spec, train, verdicts

CALIBRATED = {"membership": {"reference_models": 4}, "policy": LOOSE}


def test_the_server_finds_an_overfitted_leak_with_no_reference(tmp_path, records, overfitted):
    arm = audit_at(overfitted, site_spec(tmp_path, records["north"])).result.audit
    assert auc(arm, "unmixing", "server").low > 0.6
    assert (arm.verdict, verdicts(arm)["server"]) == ("fail", "fail")
    assert "reference" in finding(arm, "lira").skipped


def test_a_share_gives_the_servers_attack_the_same_figure(tmp_path, records, overfitted):
    export_share(Recording.open(overfitted), "north", tmp_path / "share")
    spec = site_spec(tmp_path, records["north"])
    whole, share = (audit_at(each, spec).result.audit for each in (overfitted, tmp_path / "share"))
    for attack in (("unmixing", "server"), ("loss", "outsider")):
        assert auc(share, *attack).value == pytest.approx(auc(whole, *attack).value, abs=0.002)


def test_a_simulated_run_and_its_recording_give_the_same_scores(capsys, tmp_path):
    tables = tiny_spec(membership={"reference_models": 0}, federation={"rounds": 3})
    spec = write_spec(tmp_path / "spec.toml", tables)
    assert command(capsys, "record", spec, "--out", tmp_path / "recording")[0] == 0
    arm = plan(tables).arms[0].arm
    federations = federations_of(arm)
    jobs = {w.attack.name: federations.score_job(w) for w in federations.assignments}
    site = open_site(tmp_path / "recording", spec, arm.partition.names[1])
    with Runner(Cache(), 1, "cpu") as runner:
        planned = plan_site(site, load_site_spec(spec), runner)
        _, game = planned.game_for("", "membership", MembershipGame)
        at_site = {own.attack.name: job for own, job in game.scores}
        outputs = runner.run([jobs["loss"], jobs["unmixing"], *at_site.values()])
    at = pd.Index(federations.candidate_set.rows).get_indexer(game.federations.candidate_set.rows)
    assert set(federations.candidate_set.holders[at]) == {1}
    assert np.array_equal(game.truth(outputs).mask[0], federations.targets[0].mask[at])
    losses, unmixed = (
        (outputs[at_site[attack]]["0/scores"][0], outputs[jobs[attack]]["0/scores"][0, at])
        for attack in ("loss", "unmixing")
    )
    assert losses[0] == pytest.approx(losses[1], rel=1e-3, abs=1e-6)
    assert np.corrcoef(unmixed)[0, 1] > 0.8  # The site's replays toss other coins.


def test_a_whole_recording_can_pass_and_calls_its_references_an_approximation(
    tmp_path, records, overfitted
):
    spec = site_spec(tmp_path, records["north"], **CALIBRATED, federation=RIGHT)
    arm = audit_at(overfitted, spec).result.audit
    assert arm.verdict == "pass", arm.reasons
    assert any("approximation" in warning for warning in arm.warnings)
    assert auc(arm, "replayed-lira").low > 0.5


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"every": 2}, "holds 2 of 4 rounds"),
        ({"global_only": True}, "holds no updates"),
        ({"finish": False}, "had not finished"),
    ],
)
@pytest.mark.slow
def test_a_partial_recording_gives_the_server_no_pass(tmp_path, records, options, reason):
    recording = train(tmp_path / "recording", records, **options)
    arm = audit_at(recording, site_spec(tmp_path, records["north"], **CALIBRATED)).result.audit
    assert verdicts(arm)["server"] == "inconclusive"
    assert any(reason in gap for gap in arm.gaps)


@pytest.mark.parametrize("policy", [{"max_auc": 0.55}, LOOSE])
@pytest.mark.parametrize("difference", ["scanner", "classes"])
@pytest.mark.slow
def test_records_that_differ_anyway_show_neither_a_leak_nor_its_absence(
    tmp_path, records, overfitted, difference, policy
):
    own = dict(records["north"])
    if difference == "scanner":
        own["x_test"] = 0.8 * own["x_test"] + 0.05
    else:
        kept = own["y_test"] < 5
        own["x_test"], own["y_test"] = own["x_test"][kept], own["y_test"][kept]
    arm = audit_at(overfitted, site_spec(tmp_path, own, policy=policy)).result.audit
    assert arm.verdict == "inconclusive"
    assert any("differ anyway" in reason for reason in arm.reasons)


def test_the_records_of_another_site_do_not_pass_as_this_ones(tmp_path, records, overfitted):
    own = {name: np.concatenate([records[s][name] for s in records]) for name in records["north"]}
    arm = audit_at(overfitted, site_spec(tmp_path, own, policy=LOOSE)).result.audit
    assert any("lists 450 training records and reported 150" in gap for gap in arm.gaps)


def test_patients_are_the_unit_where_there_are_groups(tmp_path, records, overfitted):
    own = records["north"]
    table = pd.DataFrame(np.concatenate([own["x_train"], own["x_test"]])).add_prefix("pixel")
    table["label"] = np.concatenate([own["y_train"], own["y_test"]])
    table["part"], table["patient"] = np.repeat(["train", "test"], 150), np.arange(300) // 3
    table.to_csv(tmp_path / "records.csv", index=False)
    data = {"source": "records.csv", "label": "label", "split": "part", "group": "patient"}
    data["standardize"] = False
    result = audit_at(overfitted, site_spec(tmp_path, own, data=data)).result
    found = finding(result.audit, "unmixing", "server")
    assert (found.unit, found.members, result.group_name) == ("group", 50, "patient")
    assert found.groups.metrics["auc"].value == found.metrics["auc"].value > 0.6


@pytest.mark.parametrize("is_shared", [False, True])
def test_ulia_ranks_a_marked_round_and_the_ranking_leaves_only_on_request(
    tmp_path, records, is_shared
):
    recording = train(tmp_path / "recording", records, steps=5, forget=7)
    spec = site_spec(tmp_path, records["north"], site={"share_ranking": is_shared})
    audit = audit_at(recording, spec)
    (table,) = audit.tables
    assert table.rows[0][1] == "7"
    assert (table in audit.result.audit.exhibits) == is_shared


def test_a_model_that_does_not_fit_is_refused(tmp_path, records, overfitted):
    with pytest.raises(InputError, match=r"does not fit.*recorded as \(128,\).*has \(32,\)"):
        open_site(overfitted, site_spec(tmp_path, records["north"], width=32))


def test_an_unknown_site_is_refused_with_the_nearest_name(tmp_path, records, overfitted):
    with pytest.raises(InputError, match="north"):
        open_site(overfitted, site_spec(tmp_path, records["north"]), "nort")


def test_an_undeclared_server_optimiser_gives_a_participant_no_pass(tmp_path, records):
    def halfway(before, sent):
        return {name: (before[name] + array) / 2 for name, array in mean(before, sent).items()}

    recording = train(tmp_path / "recording", records, aggregate=halfway, steps=20)
    gaps = {}
    for aggregator in ("fedavg", "fedopt"):
        federation = {"aggregator": aggregator, "server_learning_rate": 0.5}
        spec = site_spec(tmp_path, records["north"], federation=federation)
        gaps[aggregator] = " ".join(audit_at(recording, spec).result.audit.gaps)
    assert "set federation.aggregator" in gaps["fedavg"]
    assert "set federation.aggregator" not in gaps["fedopt"]


def test_a_limit_on_unlearning_that_was_not_tested_is_named(tmp_path, records, overfitted):
    policy = LOOSE | {"max_asr_over_prior": 0.1}
    spec = site_spec(tmp_path, records["north"], policy=policy, site={})
    warnings = audit_at(overfitted, spec).result.audit.warnings
    assert any("that limit was not tested" in warning for warning in warnings)


@pytest.mark.parametrize("is_shared", [False, True])
def test_where_one_site_sends_in_a_round_a_participant_has_the_servers_attacks(
    tmp_path, capsys, is_shared
):
    federation = {"clients": 4, "client_fraction": 0.25, "rounds": 8}
    tables = tiny_spec(federation=federation, membership={"reference_models": 0})
    spec, recording = write_spec(tmp_path / "spec.toml", tables), tmp_path / "recording"
    assert command(capsys, "record", spec, "--out", recording)[0] == 0
    opened = Recording.open(recording)
    name = opened.manifest.sites[opened.entries[0].updates[0].site]
    if is_shared:
        assert command(capsys, "share", recording, "--site", name, "--out", tmp_path / "s")[0] == 0
        (manifest,) = (tmp_path / "s").rglob("recording.json")
        recording = manifest.parent
    arm = audit_at(recording, spec, name).result.audit
    assert {finding.observer for finding in arm.findings} == {"outsider", "participant"}
    assert auc(arm, "unmixing", "participant").value is not None
