"""What the first screen says: neither more nor less than the figures bear out."""

import re

import numpy as np
import pytest

from fedaudit.audit.evidence import leaks_of
from fedaudit.federation.guarantee import OBSERVERS, Guarantee
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import Cell, CheckResult, Control, Finding, Part
from fedaudit.report.content.arms import summarise_arms
from fedaudit.report.content.first_screen import first_screen_of
from fedaudit.report.content.overview import overview_of
from fedaudit.report.content.tables import arms_table
from fedaudit.stats.metrics import evaluate_scores
from fedaudit.support.estimate import Estimate
from tests.report.results import (
    Page,
    about,
    arm,
    full_arm,
    membership,
    part,
    participation,
    printed,
    report,
    unlearning,
)


def overview(*arms, **more):
    result = report(*arms, **more)
    return overview_of(result, summarise_arms(result))


def statements(*findings, **more):
    topics = overview(arm(findings=findings), **more).topics
    return [statement for topic in topics for statement in topic.statements]


def test_a_leak_is_told_in_patients():
    whole = part("whole groups", 0.8, rate=0.23)
    finding = membership("update-alignment", "server", 0.7, 0.1, groups=whole, unit="group")
    (said,) = statements(finding, group_name="PatientID")
    assert said.sentences[0] == (
        "Of 100 patients who were trained on, the server identifies 23 (21 to 25), "
        "while wrongly naming 1 of 100 who were not."
    )


def test_an_attack_counts_for_every_stronger_observer():
    weak = [membership("trajectory", "participant", 0.55), membership("x", "server", 0.52)]
    (said,) = statements(membership(auc=0.8, rate=0.2), *weak)
    assert said.observers == ("outsider", "participant", "server")
    assert said.leak.main.value == 0.8


def test_an_attack_does_not_count_for_a_weaker_observer():
    outsider, server = statements(membership(), membership("x", "server", 0.9, 0.4))
    assert (outsider.leak.level, server.leak.level) == ("no-leak-found", "leak-found")


def test_an_auc_far_under_a_half_is_a_leak_and_is_not_hidden_by_its_rate():
    (said,) = statements(membership(auc=0.2, rate=0.0), membership("loss", auc=0.6, rate=0.0))
    assert said.leak.level == "leak-found"
    assert "picks right 80 (78 to 82) times" in said.sentences[0]


def test_a_few_exposed_members_are_a_leak_whatever_the_auc():
    (said,) = statements(membership(auc=0.51, rate=0.08))
    assert said.leak.level == "leak-found"
    assert "identifies 8 (6 to 10)" in said.sentences[0]


def test_one_leaking_site_is_named_although_the_average_shows_nothing():
    sites = [part("tiny", 0.9, margin=0.45), part("north", 0.8), part("south", 0.5)]
    (said,) = statements(membership(auc=0.51, clients=sites))
    assert said.leak.level == "leak-found"
    assert "At the worst site, north, it picks right 80" in said.text


def test_a_baseline_is_no_attack():
    lucky = unlearning("random-direction", 0.9, "participant", is_baseline=True)
    (said,) = statements(unlearning("ulia", 0.12), lucky)
    assert (said.observers, said.leak.level) == (("server",), "no-leak-found")
    assert "scores 12 (7 to 17) out of 100; guessing without the model scores 10" in said.text


def test_a_small_sample_is_said_to_be_small_and_clears_nothing():
    few = membership(auc=0.52, rate=None, margin=0.18, members=20, non_members=20)
    shown = overview(arm(findings=[few]))
    (said,) = shown.topics[0].statements
    assert said.leak.level == "too-few-samples-to-tell"
    assert "The sample is small: 20 records in and 20 out." in said.text
    assert "that takes 100 not trained on" in said.text
    assert shown.headline == "No leak was shown, and none was ruled out."


def test_an_observer_whose_attack_did_not_run_is_not_cleared():
    skipped = Finding(question="membership", observer="server", attack="x", skipped="no updates")
    assert [one.leak.level for one in statements(membership(), skipped)] == [
        "no-leak-found",
        "partly-tested",
    ]
    (alone,) = statements(skipped)
    assert (alone.leak.level, alone.text) == ("not-tested", "No attack finished: no updates.")


def test_the_best_of_many_blind_attacks_is_seldom_called_a_leak():
    rng, members = np.random.default_rng(0), np.arange(400) % 2

    def blind(name):
        return membership(name, metrics=evaluate_scores(rng.random(400), members).by_id())

    pool = [blind(str(number)) for number in range(400)]
    audits = (arm(findings=pool[start : start + 10]) for start in range(0, 400, 10))
    levels = [leaks_of(audit, QUESTIONS.values(), None)[0].level for audit in audits]
    assert levels.count("leak-found") <= 4  # Uncorrected, 4 audits in 10 would raise an alarm.
    assert "possible-leak" in levels


def test_rounding_turns_neither_few_into_none_nor_most_into_all():
    (few,) = statements(membership(rate=0.004, margin=0.003))
    (most,) = statements(membership(auc=0.99, rate=0.998, margin=0.001))
    assert "identifies 0.4 " in few.text
    assert "identifies 99.8 " in most.text


def test_a_pass_does_not_hide_a_leak_to_an_observer_outside_the_policy():
    cells = [
        Cell(question="membership", observer="outsider", verdict="pass"),
        Cell(question="membership", observer="server", verdict=None),
    ]
    findings = [membership(), membership("x", "server", 0.9, 0.4)]
    shown = overview(arm("cloak", findings, verdict="pass", decides=True, cells=cells))
    assert shown.headline == "The policy is met, and it sets no limit on a leak that was found."
    assert "It still leaks to the server" in " ".join(shown.advice)


def defended(name, accuracy, verdict, auc=0.5, **more):
    return arm(name, [membership(auc=auc)], accuracy, verdict, **more)


PLAIN = defended("none", 0.9, "fail", auc=0.7)


@pytest.mark.parametrize(
    ("arms", "expected"),
    [
        (
            [("a", 0.7, "pass"), ("b", 0.8, "pass"), ("c", 0.89, "fail")],
            "Of the defences tried, b meets the policy at the least cost in accuracy.",
        ),
        ([("a", 0.8, "fail")], "None of the defences tried meets the policy."),
        ([("a", 0.8, "inconclusive")], "None of the defences tried is shown to meet the policy."),
        (
            [("a", 0.3, "pass")],
            "None of the defences tried meets the policy and keeps a usable model.",
        ),
        ([], "No defence was tried."),
    ],
)
def test_the_advice(arms, expected):
    assert overview(PLAIN, *(defended(*each) for each in arms)).advice[0].startswith(expected)


def test_no_defence_is_recommended_where_none_is_needed():
    shown = overview(defended("none", 0.9, "pass"), defended("a", 0.91, "pass"))
    assert shown.advice[0] == "The policy is met with no defence."


def test_a_defence_that_passes_throughout_a_sweep_beats_one_that_passes_once():
    arms = [
        defended(name, accuracy, verdict, settings={"seed": seed})
        for seed, luck in enumerate(("pass", "fail"))
        for name, accuracy, verdict in (("none", 0.9, "fail"), ("a", 0.9, luck), ("b", 0.8, "pass"))
    ]
    assert "b (seed 0) meets the policy" in overview(*arms).advice[0]
    only_a = overview(*(one for one in arms if one.defense != "b"))
    assert "It does not pass as a (seed 1)." in " ".join(only_a.advice)


def test_a_pass_by_a_wrecked_model_is_called_that():
    shown = overview(PLAIN, defended("noise", 0.15, "pass", decides=True))
    assert shown.headline == "The policy is met, but by a model that is of little use."
    assert shown.alarms == [
        "The model is wrecked by noise: accuracy falls from 90.0% to 15.0%, "
        "where guessing scores 10.0%."
    ]


def test_a_model_is_wrecked_against_guessing_and_not_against_zero():
    arms = [
        defended(name, accuracy, "pass", guessing_accuracy=0.8)
        for name, accuracy in (("none", 0.95), ("mild", 0.9), ("harsh", 0.84))
    ]
    assert [one.damage for one in summarise_arms(report(*arms))] == ["", "", "wrecks the model"]


def test_a_defence_that_backfires_is_named():
    shown = overview(PLAIN, defended("cloak", 0.9, "fail", auc=0.99))
    assert "More leaks with cloak than with no defence." in shown.advice


def test_a_refuted_guarantee_is_never_shown_as_holding():
    claim = Guarantee(1.0, 1e-5, "client", "replace", ("outsider",))
    broken = defended("dp", 0.8, "pass", guarantee=claim, refutations=["ε is at least 4."])
    result = report(defended("a", 0.8, "pass", decides=True), broken, verdict="fail")
    text = Page(result.to_html()).text
    assert "Fail. The audit refutes what a defence claims." in text
    assert "Refuted. ε is at least 4." in text
    assert "ε = 1 **refuted**" in result.to_markdown()


def test_a_control_that_did_not_hold_stands_beside_the_verdict():
    control = Control(question="membership", kind="positive", held=False, detail="Nothing found.")
    shown = overview(arm(findings=[membership()], controls=[control]))
    assert shown.alarms == [
        "A check of the audit itself failed: it missed a leak that was planted."
    ]


def test_a_merged_recording_names_its_worst_site_and_recommends_nothing():
    sites = [
        defended("none", 0.9, verdict, auc, settings={"site": name}, decides=True)
        for name, verdict, auc in (("west", "fail", 0.8), ("east", "pass", 0.5))
    ]
    hidden = Estimate(None, None, None)
    suppressed = membership(classes=[Part(name="rare", metrics={"auc": hidden})])
    sites.append(sites[1].model_copy(update={"accuracy": hidden, "findings": [suppressed]}))
    result = report(*sites, source="recording")
    shown = overview_of(result, summarise_arms(result))
    assert shown.subject.endswith("at 3 sites (1 fail, 2 pass). The worst is west")
    assert shown.advice == []
    assert "Each site" in Page(result.to_html()).text


def test_a_lower_bound_is_rounded_down_and_is_not_quoted_as_the_leak():
    planted = membership("planted", metrics={"epsilon_lower_bound": Estimate(1.239, 1.239, None)})
    result = report(arm(findings=[planted, participation(0.9), membership(auc=0.6)]))
    assert "≥ 1.23" in Page(result.to_html()).text
    assert summarise_arms(result)[0].leaks[0].main.estimate == about(0.6)


def test_no_format_calls_a_system_safe():
    result = report(full_arm("none", 0.8, 0.9), full_arm("central-dp", 0.52, 0.8, decides=True))
    for text in (Page(result.to_html()).text, result.to_markdown()):
        assert "It is no guarantee" in text or "Only an accounted ε" in text
        assert not re.search(r"\b(safe|anonymous|compliant)\b", text, re.IGNORECASE)


def test_one_leaking_class_is_named_although_the_average_shows_nothing():
    (said,) = statements(membership(classes=[part("rare", 0.95), part("common", 0.5)]))
    assert said.leak.level == "leak-found"
    assert "In the worst class, rare, it picks right 95 (91 to 99)" in said.text
    assert said.sentences[0].endswith("That average hides a leak in one class.")


def test_a_site_that_leaks_whole_patients_says_so():
    sites = [part("north", 0.8, of_groups=True)]
    finding = membership(groups=part("whole groups", 0.5), clients=sites)
    (said,) = statements(finding, group_name="patient")
    assert "north, it picks right 80 (76 to 84) times in 100, for whole patients." in said.text


def test_many_records_do_not_clear_few_patients():
    few = part("whole groups", 0.5, margin=0.2).model_copy(update={"members": 9, "non_members": 8})
    (said,) = statements(membership(auc=0.51, groups=few), group_name="patient")
    assert said.leak.level == "too-few-samples-to-tell"
    assert "9 patients in and 8 out" in said.text


MISSED = Control(question="membership", kind="positive", held=False, detail="Nothing found.")


@pytest.mark.parametrize(
    ("one", "level", "words"),
    [
        (arm(findings=[membership()], controls=[MISSED]), "not-tested", "missed a planted"),
        (arm(findings=[membership()], gaps=["It diverged."]), "partly-tested", "It diverged."),
        (arm(findings=[unlearning("ulia", 1, prior=1)]), "not-tested", "could not show"),
    ],
)
def test_a_test_that_could_not_find_a_leak_clears_nothing(one, level, words):
    assert report(one).arms[0].cells[0].evidence == level
    summary = report(one).to_markdown()
    assert "No leak was shown, and none was ruled out." in summary
    assert words in summary


def test_a_server_whose_attacks_have_passed_to_the_participant_was_tested():
    asked = [Cell(question="membership", observer=who, verdict=None) for who in OBSERVERS]
    findings = [membership(), membership("update-alignment", "participant")]
    assert overview(arm(findings=findings, cells=asked)).headline == "These attacks found no leak."


def test_the_headline_tells_of_a_leak_wherever_it_is():
    sound, leaky = [membership()], [membership(auc=0.9)]
    summary = report(arm("none", sound), arm("<b>", leaky)).to_markdown()
    assert "**A leak was found, with &lt;b&gt;.**" in summary
    undecided = overview(arm("none", leaky, verdict="inconclusive", decides=True))
    assert undecided.headline.startswith("A leak was found, and")
    recognised = CheckResult(id="records-forgotten", kind="unseen-leak", outcome="failed")
    forgetting = arm(findings=[unlearning("ulia", 0.1)], checks=[recognised])
    assert overview(forgetting).headline == "A leak was found."


def test_no_leak_in_a_model_that_only_guesses_is_called_that():
    assert "of little use" in overview(arm(findings=[membership()], accuracy=0.1)).headline


def test_the_setting_with_the_highest_auc_does_not_hide_one_that_exposes_more():
    arms = [
        arm(findings=[membership(auc=auc, rate=rate)], settings={"seed": seed})
        for seed, (auc, rate) in enumerate([(0.7, 0.04), (0.66, 0.3)])
    ]
    (said,) = overview(*arms).topics[0].statements
    assert "For seed 1, it identifies 30 (28 to 32) of 100 records." in said.text


def test_an_attack_with_no_curve_and_no_parts_is_not_lost_from_view():
    parts = {"clients": [part("north", 0.6)], "classes": [part("a", 0.6)]}
    findings = [membership(auc=0.6, **parts), membership("hash-list", "server", 1.0, roc=None)]
    text = Page(report(arm(findings=findings)).to_html()).text
    assert "The other columns leave out hash-list" in text
    assert "The strongest of all, hash-list, has no curve." in text


def test_each_repeat_is_in_the_page_and_the_frame():
    result = report(arm(findings=[membership(repeats=[part("repeat 1", 0.4), part("b", 0.613)])]))
    assert re.search("Each training.*repeat 1.*0.613", Page(result.to_html()).text)
    assert list(result.to_frame().query("scope == 'repeat' and metric == 'auc'").value) == [
        0.4,
        0.613,
    ]


@pytest.mark.parametrize(
    ("accuracy", "change"),
    [(0.85, "−5.0"), (0.8999, "0.0"), (0.9, "0.0"), (0.9001, "0.0"), (0.91, "+1.0")],
)
def test_a_change_in_accuracy_has_a_sign_only_if_it_shows(accuracy, change):
    result = report(arm("none", [membership()], 0.9), arm("l2", [membership()], accuracy))
    _, defended = arms_table(result, summarise_arms(result)).rows
    assert f"{change} points" in [entry.note for entry in defended]


def first_screen(*arms, **more):
    result = report(*arms, **more)
    summaries = summarise_arms(result)
    return first_screen_of(result, summaries, overview_of(result, summaries))


@pytest.mark.parametrize(
    ("found", "verdict", "answer"),
    [
        (membership(auc=0.8), "fail", "Leaks beyond the limit"),
        (membership(auc=0.56), "pass", "Leaks, within the limit"),
        (membership(auc=0.6), "inconclusive", "Leaks, perhaps beyond the limit"),
        (membership(auc=0.8), None, "Leaks, and no limit is set"),
        (membership(), "pass", "No leak found"),
        (membership(), "inconclusive", "Cannot tell"),
        (membership(margin=0.2), None, "Cannot tell"),
    ],
)
def test_each_cell_of_the_grid_has_one_plain_answer(found, verdict, answer):
    screen = first_screen(arm(findings=[found], verdict=verdict, decides=True))
    (own,) = screen.grid.values()
    assert own[0].text == answer
    assert len(screen.unasked) == len(QUESTIONS) - 1


def test_the_first_screen_has_no_term_of_art_and_the_terminal_fits_a_screen():
    result = report(full_arm("none", 0.8, 0.9, decides=True))
    text = Page(result.to_html().partition('<section id="officer"')[0]).text
    assert not re.search(r"AUC|TPR|FPR|ASR|lira|ulia|noise-scale|max_|\[", text)
    for words in ("The worst that was found", "What to do next", "Not tested", "Signature"):
        assert words in text
    assert len(printed(result, width=100, details=False).splitlines()) <= 24


def proven_site(auc):
    held = Guarantee(0.3, 1e-5, "group", "add-or-remove", OBSERVERS, ("Each group is whole.",))
    proof = {"rests_on_proof": True, "is_bounded": True, "bounded_by": 0}
    cell = Cell(
        question="membership", observer="outsider", verdict="pass", bounds={"auc": 0.575}, **proof
    )
    site = arm(
        "dp-sgd",
        [membership(auc=auc, margin=0.2)],
        verdict="pass",
        decides=True,
        cells=[cell],
        guarantee=held,
        sent_beside=["eval_loss (evaluate, 1 number)"],
        settings={"site": "north"},
    )
    return report(site, source="recording", group_name="patient_nbr").to_html()


def test_a_proven_run_says_what_is_proven_for_a_patient_and_what_was_sent_outside_it():
    html = proven_site(0.52)
    text = Page(html.partition('<section id="officer"')[0]).text
    # For ε = 0.3, no AUC exceeds e^ε / (1 + e^ε) = 0.574.
    for words in ("ε = 0.3 for one patient", "at most 58 times", "Each patient is", "eval_loss"):
        assert words in text
    assert 'class="proven"' in html
    assert "nothing bounds" not in text
    assert "luck" not in text
    assert "proven at most 0.575" in Page(html).text
    assert "proven bound" in html


def test_a_figure_above_the_bound_that_refutes_nothing_is_explained():
    assert "by no more than luck explains" in Page(proven_site(0.65)).text


def test_a_pass_by_measurement_looks_different_and_says_that_nothing_bounds_it():
    html = report(arm(findings=[membership()], verdict="pass", decides=True)).to_html()
    assert 'class="proven"' not in html
    assert "nothing bounds a better attack" in Page(html.partition("<nav")[0]).text


@pytest.mark.parametrize(
    ("source", "more", "words"),
    [
        ("simulation", {}, "Only the recording of a real run shows what left"),
        ("recording", {}, "No site's result says what else it sent"),
        ("recording", {"sent_beside": []}, "Only models left the sites"),
        ("recording", {"sent_beside": ["loss"]}, "Only models and a few numbers left"),
        (
            "recording",
            {
                "sent_beside": ["rows"],
                "checks": [
                    CheckResult(id="nothing-else-sent", kind="unseen-leak", outcome="failed")
                ],
            },
            "More than a few numbers left a site",
        ),
    ],
)
def test_the_officers_table_answers_each_test_or_says_why_not(source, more, words):
    html = report(arm(findings=[membership(auc=0.9)], **more), source=source).to_html()
    text = Page(html.partition('<section id="officer">')[2].partition("</section>")[0]).text
    assert words in text
    assert "picks right 90" in text
    assert text.count("It was not asked") == 4
    assert "no claim of compliance" in text


def test_the_officers_table_does_not_hide_an_unjudged_leak_behind_a_pass():
    cells = [
        Cell(question="membership", observer="outsider", verdict="pass"),
        Cell(question="membership", observer="server", verdict=None),
    ]
    findings = [membership(), membership("unmixing", "server", auc=0.9)]
    html = report(arm(findings=findings, verdict="pass", decides=True, cells=cells)).to_html()
    table = Page(html.partition('<section id="officer">')[2].partition("</section>")[0]).text
    assert "Leaks, and no limit is set" in table
