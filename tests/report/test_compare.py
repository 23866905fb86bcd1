"""`fedaudit compare`."""

import pytest

from fedaudit.federation.guarantee import Guarantee
from fedaudit.questions.results import Control, Finding
from fedaudit.report.comparison import compare
from tests.helpers import command
from tests.report.results import arm, fifty_arms, membership, part, report, unlearning

SKIPPED = Finding(question="membership", observer="outsider", attack="lira", skipped="diverged")
LIRA = membership(auc=0.6)


@pytest.fixture
def compared(tmp_path, capsys):
    def run(old, new, *options):
        for name, result in (("old", old), ("new", new)):
            (tmp_path / name).write_text(result.to_json(), encoding="utf-8")
        return command(capsys, "compare", tmp_path / "old", tmp_path / "new", *options)

    return run


@pytest.mark.parametrize(
    ("new", "status"),
    [
        pytest.param([LIRA], 0, id="the same"),
        pytest.param([membership(auc=0.635)], 0, id="within the intervals"),
        pytest.param([membership(auc=0.645)], 3, id="beyond the intervals"),
        pytest.param([membership(auc=0.5)], 0, id="fallen"),
        pytest.param([membership(auc=0.3)], 3, id="grown with the sign turned"),
        pytest.param([membership(auc=0.6, rate=0.2)], 3, id="the rate alone"),
        pytest.param([LIRA, membership("new", auc=0.8)], 3, id="a new and better attack"),
        pytest.param([LIRA, membership("new", auc=0.55)], 0, id="a new and weaker attack"),
        pytest.param([LIRA, membership("x", auc=0.9, is_baseline=True)], 0, id="a baseline"),
        pytest.param([SKIPPED], 4, id="the attack no longer finishes"),
        pytest.param([membership("loss", auc=0.5)], 4, id="the attack was dropped"),
        pytest.param([membership(auc=0.6, rate=None)], 4, id="the rate is no longer resolved"),
        pytest.param([unlearning("ulia", 0.9)], 4, id="nothing in common"),
    ],
)
def test_the_exit_status(compared, new, status):
    assert compared(report(arm(findings=[LIRA])), report(arm(findings=new)))[0] == status


def test_growth_at_one_site_counts():
    def audit(north):
        return report(arm(findings=[membership(clients=[part("a", 0.55), part("north", north)])]))

    (change,) = compare(audit(0.5), audit(0.8)).grown
    assert change.new.part.name == "north"


def test_arms_are_paired_by_name_and_not_by_order():
    result = fifty_arms()
    comparison = compare(result, result.model_copy(update={"arms": result.arms[::-1]}))
    assert (comparison.grown, comparison.fallen, comparison.lines) == ([], 0, [])
    assert comparison.compared > 50


def test_dropping_the_defence_is_growth():
    leaky, sound = [membership(auc=0.8)], [membership()]
    old = report(arm("none", leaky), arm("dp", sound, decides=True))
    (change,) = compare(old, report(arm("none", leaky, decides=True))).grown
    assert change.arm == "no defence in place of dp"


def test_a_site_that_no_longer_reports_is_inconclusive():
    sites = [arm(findings=[LIRA], settings={"site": name}, decides=True) for name in "ab"]
    comparison = compare(report(*sites, source="recording"), report(sites[0], source="recording"))
    assert comparison.is_inconclusive
    assert comparison.lines == ["Only in the old report, and so not compared: b."]


def test_a_lost_guarantee_is_told():
    held = Guarantee(1.0, 1e-5, "client", "replace", ("outsider",))
    lines = compare(report(arm("dp", [LIRA], guarantee=held)), report(arm("dp", [LIRA]))).lines
    assert lines == [f"For dp, the guarantee was {held}, and is gone."]


def test_markdown_shows_both_figures(compared):
    old, new = (report(arm(findings=[membership(auc=auc)])) for auc in (0.6, 0.7))
    status, out, _ = compared(old, new, "--markdown")
    assert status == 3
    assert "| 0.600 (0.580 to 0.620) | 0.700 (0.680 to 0.720) |" in out


def test_both_bad_files_are_named_at_once(tmp_path, capsys):
    (tmp_path / "new.json").write_text("{}")
    status, _, errors = command(capsys, "compare", tmp_path / "old.json", tmp_path / "new.json")
    assert status == 2
    assert "old.json: it cannot be read" in errors
    assert "new.json: it has no schema_version" in errors


def test_a_small_site_does_not_hide_growth_at_another():
    def audit(north):
        return report(arm(findings=[membership(clients=[part("a", 0.5, 0.45), north])]))

    comparison = compare(audit(part("north", 0.5)), audit(part("north", 0.8, of_groups=True)))
    assert comparison.table.rows[0][2].text == "AUC, site, north, whole groups"
    assert not compare(audit(part("north", 0.5)), audit(part("north", 0.585))).grown


def test_with_no_policy_any_arm_that_is_gone_is_inconclusive():
    plain = arm("none", [LIRA])
    old, new = report(plain, arm("dp", [membership()])), report(plain, arm("cloak", [LIRA]))
    assert compare(old, new).is_inconclusive


@pytest.mark.parametrize(
    "fault",
    [
        {"controls": [Control(question="membership", kind="positive", held=False, detail="")]},
        {"gaps": ["Training diverged."]},
    ],
)
def test_a_new_audit_that_went_wrong_does_not_show_that_nothing_grew(compared, fault):
    assert compared(report(arm(findings=[LIRA])), report(arm(findings=[LIRA], **fault)))[0] == 4


def test_an_epsilon_that_is_newly_refuted_fails(compared):
    refuted = arm(findings=[LIRA], refutations=["ε is at least 4."])
    assert compared(report(arm(findings=[LIRA])), report(refuted))[0] == 3


def test_an_attack_that_passes_to_a_weaker_observer_is_not_lost():
    def audit(observer, auc):
        return report(arm(findings=[LIRA, membership("update-alignment", observer, auc)]))

    assert not compare(audit("server", 0.6), audit("participant", 0.6)).is_inconclusive
    assert compare(audit("server", 0.8), audit("participant", 0.8)).grown


def test_a_leak_that_could_not_be_measured_before_is_told():
    old, new = (report(arm(findings=[membership(rate=rate)])) for rate in (None, 0.4))
    assert "a leak with no old figure" in compare(old, new).lines[0]


def test_a_lucky_repeat_is_not_growth():
    old, new = (report(arm(findings=[membership(repeats=[part("a", auc)])])) for auc in (0.5, 0.7))
    assert not compare(old, new).grown


def test_a_first_defence_is_held_against_none_although_the_old_report_had_no_policy():
    plain = arm("none", [LIRA])
    new = report(plain, arm("cloak", [membership(auc=0.9)], decides=True))
    assert compare(report(plain), new).grown


@pytest.mark.parametrize(("epsilon", "status"), [(0.5, 0), (1.0, 0), (500.0, 3), (None, 3)])
def test_an_epsilon_that_is_larger_or_lost_fails(compared, epsilon, status):
    def audit(epsilon):
        held = epsilon and Guarantee(epsilon, 1e-5, "record", "add-or-remove", ("outsider",))
        return report(arm("dp-sgd", [LIRA], guarantee=held))

    assert compared(audit(1.0), audit(epsilon))[0] == status
