import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedaudit.federation.guarantee import HONEST, OBSERVERS, Guarantee
from fedaudit.questions.results import ArmResult, Finding
from fedaudit.report.report import Report
from fedaudit.site.merge import alone, merge
from fedaudit.site.result import SiteResult
from fedaudit.site.suppression import for_sending
from fedaudit.support.errors import InputError
from fedaudit.support.estimate import Estimate
from tests.helpers import auc, audit, command
from tests.site.sites import NAMES, audit_at, site_spec

SAMPLE = Path(__file__).with_name("site-result-v1.json")


def results(**verdicts):
    sample = SiteResult.read(SAMPLE)
    return {
        Path(site): sample.model_copy(
            update={"site": site, "audit": sample.audit.model_copy(update={"verdict": verdict})}
        )
        for site, verdict in verdicts.items()
    }


def test_the_stored_sample_of_version_1_reads():
    result = SiteResult.read(SAMPLE)
    assert (result.site, result.sites, result.audit.verdict) == ("north", list(NAMES), "fail")
    assert auc(result.audit, "update-alignment").low > 0.6


def test_the_stored_sample_of_version_2_reads():
    result = SiteResult.read(SAMPLE.with_name("site-result-v2.json"))
    assert (result.site, result.audit.verdict) == ("north", "fail")
    assert result.settings["federation.learning_rate"] == 0.01


def test_the_stored_sample_of_version_3_reads_with_its_proof():
    result = SiteResult.read(SAMPLE.with_name("site-result-v3.json"))
    merged = merge({Path(): result.model_copy(update={"sites": [result.site], "site_count": 1})})
    assert (merged.verdict, result.audit.guarantee.unit) == ("pass", "group")
    assert {cell.answer for cell in merged.arms[0].cells} == {"proven"}


def test_one_proven_site_of_three_is_not_called_a_proven_run():
    merged = Report.of(merge({Path(): SiteResult.read(SAMPLE.with_name("site-result-v3.json"))}))
    assert merged.verdict == "inconclusive"
    assert "1 of 3 sites" in merged.to_markdown()
    assert "This pass is proven" not in merged.to_markdown()


@pytest.mark.parametrize(("share", "is_sent"), [(0.995, False), (0.7, True)])
def test_a_share_that_counts_a_few_patients_stays_at_the_site(share, is_sent):
    metrics = {"right_for_members": Estimate(share, share - 0.1, 1.0)}
    found = Finding(
        question="attribute",
        observer="server",
        attack="x",
        metrics=metrics,
        members=200,
        non_members=200,
    )
    (sent,) = for_sending(ArmResult(defense="none", findings=[found]), 11).findings
    assert bool(sent.metrics) == is_sent


def test_sites_that_differ_in_their_settings_or_their_models_are_pointed_out():
    given = results(north="pass", south="pass", west="pass")
    for path, result in given.items():
        is_odd = result.site == "west"
        own = {"settings": {"federation.batch_size": 8 if is_odd else 32}}
        given[path] = result.model_copy(update=own | {"received": {1: "a", 2: "ab"[is_odd]}})
    merged = merge(given)
    assert merged.verdict == "inconclusive"
    assert merged.reasons[0].startswith("In round 2, west received another model")
    assert "8 at west" in merged.warnings[0]


@pytest.mark.parametrize(
    ("west", "unproven"),
    [((2, 2), []), ((1, 2), ["north", "south"]), (None, ["north", "south"]), ((3, 3), ["west"])],
)
def test_shared_noise_counts_only_if_the_other_sites_added_as_much(west, unproven):
    given = results(north="pass", south="pass", west="pass")
    shared = Guarantee(1.0, 1e-5, "group", "add-or-remove", HONEST)
    own = Guarantee(1.5, 1e-5, "group", "add-or-remove", OBSERVERS)
    for path, result in given.items():
        proven = {"verdict": "pass", "rests_on_proof": True, "is_bounded": True}
        cells = [cell.model_copy(update=proven) for cell in result.audit.cells]
        arm = {"cells": cells, "guarantee": shared, "other_guarantees": [own]}
        noise = west if result.site == "west" else (2, 2)
        changes = {"audit": result.audit.model_copy(update=arm), "noise_in_sum": noise}
        given[path] = result.model_copy(update=changes)
    merged = merge(given)
    assert merged.verdict == ("inconclusive" if unproven else "pass")
    for name, arm in zip(NAMES, merged.arms, strict=True):
        assert arm.guarantee == (own if name in unproven else shared)
        assert {cell.answer == "proven" for cell in arm.cells} == {name not in unproven}


def test_a_verdict_is_for_patients_only_if_it_is_so_at_every_site():
    given = results(north="pass", south="pass", west="pass")
    for name in NAMES:
        assert merge(given).group_name is None
        given[Path(name)] = given[Path(name)].model_copy(update={"group_name": "patient"})
        if name == "south":
            assert "no data.group at west" in merge(given).warnings[0]
    assert merge(given).group_name == "patient"
    given[Path("west")] = given[Path("west")].model_copy(update={"group_name": "mrn"})
    assert merge(given).group_name == "group"


def proven(**changes):
    """The stored pass by proof at each of three sites."""
    sample = SiteResult.read(SAMPLE.with_name("site-result-v3.json"))
    same = {"sites": [], "received": {}, "noise_in_sum": None}
    return {
        Path(site): sample.model_copy(update={"site": site, **same, **changes}) for site in NAMES
    }


@pytest.mark.parametrize("is_covered", [False, True])
def test_a_pass_says_first_if_it_leaves_out_patients_at_several_sites(is_covered):
    sample = proven()[Path("north")]
    (joint,) = (claim for claim in sample.audit.guarantees if claim.sites == 3)
    limits = {"max_auc": joint.auc_at_most + (0.01 if is_covered else -0.01)}
    given = proven(policy=sample.policy | limits | {"max_tpr_at_1pct_fpr": 1, "max_site_gain": 1})
    for result in (merge(given), alone(given[Path("north")])):
        assert result.verdict == "pass"
        assert any("several sites" in reason for reason in result.reasons) != is_covered
        headline = Report.of(result).to_markdown().split("**")[1]
        assert ("does not cover any patient who" in headline) != is_covered


def test_a_pass_by_measurement_never_covers_them():
    assert "several sites" in merge(results(north="pass", south="pass", west="pass")).reasons[0]


def test_a_result_from_before_the_run_went_on_keeps_it_from_a_pass():
    given = proven(rounds=6) | {Path("north"): proven(rounds=2)[Path("north")]}
    merged = merge(given)
    assert merged.verdict == "inconclusive"
    assert "6 rounds, and the audit at north ends before" in merged.reasons[0]


def test_more_results_than_the_recorders_were_told_of_sites_are_refused():
    with pytest.raises(InputError, match="2 sites, and there are results from 3"):
        merge(proven(site_count=2))


@pytest.mark.parametrize("west", ["pass", "inconclusive", "fail"])
def test_the_worst_site_decides(west):
    merged = merge(results(north="pass", south="pass", west=west))
    assert (merged.verdict, [arm.verdict for arm in merged.arms]) == (west, ["pass", "pass", west])


def test_a_missing_site_is_named_and_keeps_the_verdict_from_a_pass():
    merged = merge(results(north="pass", south="pass"))
    assert merged.verdict == "inconclusive"
    assert "'west'" in merged.reasons[0]
    assert merge(results(north="fail")).verdict == "fail"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"run": "0" * 32}, "another run"),
        ({"models": "0" * 64}, "other global models"),
        ({"policy": None}, "another policy"),
        ({"site": "north"}, "Give one a site"),
    ],
)
def test_results_that_do_not_belong_together_are_refused(change, cause):
    given = results(north="pass", south="pass")
    given[Path("south")] = given[Path("south")].model_copy(update=change)
    with pytest.raises(InputError, match=cause):
        merge(given)


@pytest.mark.parametrize(("min_cell", "shows_classes"), [(5, True), (40, False)])
def test_a_result_holds_no_curve_and_no_small_cell(
    tmp_path, records, overfitted, min_cell, shows_classes
):
    spec = site_spec(tmp_path, records["north"], site={"min_cell": min_cell})
    findings = audit_at(overfitted, spec).result.audit.findings
    assert not any(finding.roc for finding in findings)
    classes = [part for finding in findings for part in finding.classes]
    assert bool(classes) == shows_classes
    assert not any(part.members for part in classes)


@pytest.mark.slow
def test_from_shares_to_the_merged_report(capsys, tmp_path, records, overfitted):
    for site in NAMES:
        share, spec = tmp_path / site / "share", site_spec(tmp_path / site, records[site])
        assert command(capsys, "share", overfitted, "--site", site, "--out", share)[0] == 0
        out = tmp_path / f"{site}.json"
        assert command(capsys, "site", share, spec, "--out", out, "--workers", 1)[0] == 3
        assert str(tmp_path) not in out.read_text()
    sent = sorted(tmp_path.glob("*.json"))
    options = ["--out", tmp_path / "report", "--recording", overfitted]
    assert command(capsys, "merge", *sent, *options)[0] == 3
    report = json.loads((tmp_path / "report" / "report.json").read_text())
    assert [arm["settings"]["site"] for arm in report["arms"]] == list(NAMES)


def test_a_truncated_recording_exits_with_2(capsys, tmp_path, records, overfitted):
    copy = shutil.copytree(overfitted, tmp_path / "recording")
    model = sorted((copy / "models").iterdir())[3]
    model.write_bytes(model.read_bytes()[:100])
    arguments = [copy, site_spec(tmp_path, records["north"]), "--out", tmp_path / "out.json"]
    status, _, said = command(capsys, "site", *arguments, "--name", "north")
    assert (status, (tmp_path / "out.json").exists()) == (2, False)
    assert model.name[:8] in said.replace("\n", "")


def test_patients_who_are_found_in_paths_count_as_groups(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(48):
        path = tmp_path / "ab"[number % 2] / f"p{number // 2}-{number}.png"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (8, 8), np.uint8)).save(path)
    data = {"source": str(tmp_path), "group_pattern": r"p(\d+)-"}
    result = audit({"data": data, "federation": {"clients": 2, "rounds": 1}})
    assert result.group_name == "group"
