"""The page below the first screen: its tables and charts."""

import math
import re
import tomllib
from html import unescape

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import Provenance, RocCurve
from fedaudit.report.content.arms import summarise_arms
from fedaudit.report.content.attack_tables import breakdown_table
from fedaudit.report.content.tradeoff import at_equal_utility, leak_at, tradeoffs
from fedaudit.report.page.leak_charts import roc_chart, tradeoff_chart
from fedaudit.report.page.plots import plot_chart
from fedaudit.support.exhibits import Plot, Series
from tests.report.results import Page, arm, fifty_arms, membership, report, unlearning


def corners(shape):
    numbers = list(map(float, re.findall(r"[-\d.]+", shape.path.partition("m")[0])))
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def shapes(chart, kind):
    return [shape for shape in chart.shapes if kind in shape.classes.split()]


def noise_sweep():
    """Both defences lie on straight lines, and `b` leaks 0.1 more at any accuracy."""
    arms = [arm("none", [membership(auc=0.9)], 0.9, "fail")]
    for name, extra, accuracies in (("a", 0, (0.2, 0.9, 0.6)), ("b", 0.1, (0.85, 0.55))):
        arms += [
            arm(name, [membership(auc=0.5 + extra + each / 4)], each, strength=round(1 - each, 2))
            for each in accuracies
        ]
    result = report(*arms)
    ((panel,),) = tradeoffs(result, summarise_arms(result)).values()
    return panel


def test_the_trade_off_has_a_curve_for_each_defence_in_the_order_of_its_noise():
    curves = {curve.name: [point.tag for point in curve.points] for curve in noise_sweep().curves}
    assert curves == {"no defence": [""], "a": ["0.1", "0.4", "0.8"], "b": ["0.15", "0.45"]}


def test_defences_are_compared_at_equal_accuracy_and_never_beyond_their_points():
    panel = noise_sweep()
    _, a, b = panel.curves
    assert leak_at(a, 0.7).value == pytest.approx(0.675)
    assert leak_at(b, 0.5) is None
    first, second = at_equal_utility(panel).rows
    gaps = [
        float(two.text) - float(one.text) for one, two in zip(first[1:], second[1:], strict=True)
    ]
    assert gaps == pytest.approx([0.1] * 3, abs=0.002)


def test_the_trade_off_marks_a_wrecked_model_without_colour():
    chart = tradeoff_chart(noise_sweep(), policy={"max_auc": 0.6})
    (hollow,) = shapes(chart, "hollow")
    assert "accuracy 20.0%" in hollow.tip
    assert {"model wrecked", "guessing", "limit"} <= {label.text for label in chart.labels}
    assert len({key.marker for key in chart.keys}) == 3


def test_a_curve_never_joins_different_federations():
    result = fifty_arms()
    panels = tradeoffs(result, summarise_arms(result))
    assert len(panels) == 5
    assert [len(curve.points) for curve in panels["aggregator fedyogi"][0].curves] == [1, 3, 3, 3]


def test_defences_that_differ_in_kind_get_curves_of_their_own():
    gates = [
        arm("cloak", [membership()], defense_settings=[{"name": "cloak", "gate": gate, "alpha": 1}])
        for gate in ("exact", "always")
    ]
    result = report(*gates)
    ((panel,),) = tradeoffs(result, summarise_arms(result)).values()
    assert [curve.name for curve in panel.curves] == ["cloak (gate exact)", "cloak (gate always)"]


def test_a_roc_curve_is_drawn_on_logarithmic_axes():
    # TPR = 10 FPR up to 10%, which on these axes is the diagonal raised by one decade.
    tenfold = membership(roc=RocCurve(fpr=[0, 0.1, 1], tpr=[0, 1, 1]))
    chart = roc_chart(arm(findings=[tenfold]), QUESTIONS["membership"])
    assert [text for _, text in chart.x.ticks] == ["100%", "10%", "1%", "0.1%"]
    (line,) = shapes(chart, "line")
    for x, y in corners(line):
        across = (x - chart.left) / (chart.right - chart.left)
        up = (chart.bottom - y) / (chart.bottom - chart.top)
        assert up == pytest.approx(min(across + 1 / 3, 1), abs=0.002)


def test_the_roc_chart_keeps_each_observers_best_attack():
    many = [membership(str(number), "server", 0.8) for number in range(9)]
    chart = roc_chart(arm(findings=[*many, membership("loss", auc=0.55)]), QUESTIONS["membership"])
    assert "loss (outsider)" in [key.name for key in chart.keys]


def test_unlearning_is_a_table_of_method_by_level_by_attack():
    def request(method, level, asr):
        findings = [
            unlearning("prior", 0.1, "participant", is_baseline=True),
            unlearning("calibrated", asr / 2, "participant"),
            unlearning("calibrated", asr),
        ]
        return arm(
            findings=findings, settings={"unlearning.method": method, "unlearning.level": level}
        )

    result = report(request("retrain", "sample", 0.6), request("sga-ewc", "class", 0.9))
    table = breakdown_table(result, summarise_arms(result), QUESTIONS["unlearning"])
    assert table.columns[2:] == [
        "calibrated (server)",
        "calibrated (participant)",
        "prior (chance)",
    ]
    assert [[entry.text for entry in row] for row in table.rows] == [
        ["retrain", "sample", "0.60", "0.30", "0.10"],
        ["sga-ewc", "class", "0.90", "0.45", "0.10"],
    ]


def test_among_many_bars_the_marked_one_is_kept_and_starred():
    scores = Series(name="s", x=[f"c{n}" for n in range(200)], y=list(range(200)), marked=[0])
    chart = plot_chart(Plot(id="p", kind="bars", title="", x_label="", y_label="", series=[scores]))
    assert "★ c0" in [label.text for label in chart.labels]
    assert "30 of 200" in chart.caption


def test_a_line_breaks_where_a_value_is_missing():
    curve = Series(name="s", x=[1, 2, 3, 4, 5], y=[1, 2, None, 4, 5])
    chart = plot_chart(Plot(id="p", title="", x_label="", y_label="", series=[curve]))
    assert [len(corners(line)) for line in shapes(chart, "line")] == [2, 2]


FINITE = st.floats(allow_nan=False, allow_infinity=False)
SERIES = st.builds(
    Series,
    name=st.just("s"),
    x=st.lists(FINITE, max_size=4) | st.lists(st.text(max_size=30), max_size=4),
    y=st.lists(st.none() | FINITE, max_size=4),
)


@given(st.lists(SERIES, max_size=3), st.sampled_from(["lines", "bars"]), st.booleans())
def test_any_plot_stays_within_its_frame(series, kind, is_log):
    labels = {"id": "p", "title": "", "x_label": "", "y_label": ""}
    chart = plot_chart(Plot(**labels, kind=kind, series=series, log_x=is_log, log_y=is_log))
    assert 2 <= len(chart.x.ticks) <= 12 or not chart.x.is_log
    for x, y in (corner for shape in shapes(chart, "line") for corner in corners(shape)):
        assert math.isfinite(x + y)
        assert chart.left <= x <= chart.right
        assert chart.top <= y <= chart.bottom


def test_the_spec_is_shown_as_toml_that_reads_back():
    spec = {
        "data": {"source": 'C:\\a "b"\n東', "categories": {"blood type": ["A"]}},
        "seed": 1,
        "defenses": [{"name": "a", "delta": 1e-05, "also": [{"name": "b"}]}, {"name": "c"}],
        "sweep": {"federation.counts": [[[1, 2]]], "x.y": [True]},
    }
    html = report(arm(), provenance=Provenance(spec=spec | {"unset": None}, versions={})).to_html()
    assert tomllib.loads(unescape(re.search("<pre>(.*)</pre>", html, re.DOTALL)[1])) == spec


def test_the_page_is_whole_in_itself_and_its_links_lead_somewhere():
    html = fifty_arms().to_html()
    attributes = [found for _, found in Page(html).elements]
    ids = [found["id"] for found in attributes if "id" in found]
    links = {found[key] for found in attributes for key in ("href", "src") if key in found}
    assert len(ids) == len(set(ids))
    assert links - {f"#{name}" for name in ids} == {"data:,"}
    assert not re.search(r"url\(|@import|https?:", html)


def test_an_audit_of_accuracy_alone_still_says_what_was_not_tested():
    text = Page(report(arm()).to_html()).text
    for expected in (
        "only accuracy was measured",
        "Membership was not asked",
        "Reconstruction of records from gradients",
        "A malicious server",
        "Collusion",
        "f00d" * 16,
    ):
        assert expected in text
