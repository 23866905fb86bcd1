"""The page below the first screen: its tables and charts."""

import re
import tomllib
from html import unescape
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import Provenance, RocCurve
from fedaudit.report.content.arms import summarise_arms
from fedaudit.report.content.attack_tables import breakdown_table
from fedaudit.report.content.tradeoff import at_equal_utility, leak_at, tradeoffs
from fedaudit.report.page.canvas import drawing
from fedaudit.report.page.charts import plot_chart, roc_chart, tradeoff_chart
from fedaudit.support.exhibits import Plot, Series
from tests.report.results import Page, arm, fifty_arms, full_arm, membership, report, unlearning


class Drawn:
    """A chart as a reader sees it: taken from its SVG alone."""

    def __init__(self, draw, *arguments):
        with drawing() as canvas:
            self.chart = draw(canvas, *arguments)
        self.svg = ElementTree.fromstring(str(self.chart.svg))
        self.texts = [text.text for text in self.svg.iter("text")]
        self.legend = [key["name"] for key in self.chart.legend]

    def groups(self, kind):
        return self.svg.findall(f".//g[@class='{kind}']")

    def corners(self, group):
        path = group.find(".//path")
        found = re.findall(r"[-\d.]+", "" if path is None else path.get("d", ""))
        return np.array(found, dtype=float).reshape(-1, 2)

    def ticks(self, axis):
        """The position of each grid line, by its label."""
        return [
            (tick.findtext(".//text"), self.corners(tick)[0, "xy".index(axis)])
            for tick in self.groups(f"{axis}tick")
        ]

    def scale(self, axis, is_log):
        """The ticks' positions, and the values that their labels give, or their logarithms."""
        labels, positions = zip(*self.ticks(axis), strict=True)
        values = [float(text.replace(",", "").replace("%", "e-2")) for text in labels]
        return np.array(positions), np.log10(values) if is_log else np.array(values)

    def read(self, axis, positions, is_log):
        """What these positions stand for, by a ruler laid through the first and last ticks."""
        (first, *_, last), (low, *_, high) = self.scale(axis, is_log)
        return low + (high - low) * (positions - first) / (last - first)


def plot(*series, **more):
    return Plot(**{"id": "p", "title": "", "x_label": "", "y_label": "", **more}, series=series)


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
    drawn = Drawn(tradeoff_chart, noise_sweep(), {"max_auc": 0.6})
    (hollow,) = drawn.groups("hollow")
    assert "accuracy 20.0%" in hollow.findtext(".//title")
    assert {"model wrecked", "guessing", "limit"} <= set(drawn.texts)
    assert len({key["marker"] for key in drawn.chart.legend}) == 3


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
    drawn = Drawn(roc_chart, arm(findings=[tenfold]), QUESTIONS["membership"])
    assert [text for text, _ in drawn.ticks("x")] == ["100%", "10%", "1%", "0.1%"]
    (line,) = drawn.groups("line")
    xs, ys = drawn.corners(line).T
    fpr, tpr = drawn.read("x", xs, is_log=True), drawn.read("y", ys, is_log=True)
    assert (fpr[0], fpr[-1]) == pytest.approx((-3, 0), abs=1e-4)
    assert tpr == pytest.approx(np.minimum(fpr + 1, 0), abs=0.005)


def test_the_roc_chart_keeps_each_observers_best_attack():
    many = [membership(str(number), "server", 0.8) for number in range(9)]
    findings = [*many, membership("loss", auc=0.55)]
    assert (
        "loss (outsider)"
        in Drawn(roc_chart, arm(findings=findings), QUESTIONS["membership"]).legend
    )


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
    drawn = Drawn(plot_chart, plot(scores, kind="bars"))
    assert "★ c0" in drawn.texts
    assert "30 of 200" in drawn.chart.caption
    bars = {bar.findtext("title"): bar.get("d").split() for bar in drawn.groups("bars")[0]}
    *_, end, height = bars["c180: 180"]
    assert drawn.read("x", float(end), is_log=False) == pytest.approx(180)
    assert dict(drawn.ticks("y"))["c180"] == pytest.approx(float(height))


def test_a_line_breaks_where_a_value_is_missing():
    curve = Series(name="s", x=[1, 2, 3, 4, 5], y=[1, 2, None, 4, 5])
    (line,) = Drawn(plot_chart, plot(curve)).groups("line")
    assert re.findall("[A-Z]", line.find("path").get("d")) == ["M", "L", "M", "L"]


FINITE = st.floats(allow_nan=False, allow_infinity=False)
SERIES = st.builds(
    Series,
    name=st.just("s"),
    x=st.lists(FINITE, max_size=4) | st.lists(st.text(max_size=30), max_size=4),
    y=st.lists(st.none() | FINITE, max_size=4),
)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(SERIES, max_size=3), st.sampled_from(["lines", "bars"]), st.booleans())
@example([Series(name="s", x=[-1e308, 1e308], y=[1e308, 5e-324])], "lines", False)
@example([Series(name="s", x=[5e-324, 1e308], y=[1e308, 5e-324])], "lines", True)
def test_any_plot_stays_within_its_frame(series, kind, is_log):
    drawn = Drawn(plot_chart, plot(*series, kind=kind, log_x=is_log, log_y=is_log))
    frame = drawn.corners(drawn.groups("patch")[0])
    for shape in (*drawn.groups("line"), *drawn.groups("bars")):
        assert (drawn.corners(shape) >= frame.min(axis=0) - 0.01).all()
        assert (drawn.corners(shape) <= frame.max(axis=0) + 0.01).all()


@pytest.mark.parametrize("is_log", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        [1, 2, 3],
        [0.51, 0.93, 0.62],
        [7, 7],
        [-3.5, 0, 12],
        [100_001, 100_090],
        [2e-9, 3e12],
        [2e-9, 3e-9],
    ],
)
def test_a_point_can_be_read_off_linear_and_logarithmic_axes(values, is_log):
    series = Series(name="s", x=values, y=values)
    drawn = Drawn(plot_chart, plot(series, log_x=is_log, log_y=is_log))
    expected = np.log10([value for value in values if value > 0]) if is_log else values
    for axis in "xy":
        positions, labelled = drawn.scale(axis, is_log)
        tolerance = 1e-4 * np.ptp(labelled)
        assert 2 <= len(set(labelled)) == len(labelled) <= 8
        assert drawn.read(axis, positions, is_log) == pytest.approx(labelled, abs=tolerance)
        markers = np.array([float(marker.get(axis)) for marker in drawn.svg.iter("use")])
        assert drawn.read(axis, markers, is_log) == pytest.approx(expected, abs=tolerance)


def test_rounds_get_whole_ticks():
    drawn = Drawn(plot_chart, plot(Series(name="s", x=[1, 2, 3], y=[0, 1, 0.5])))
    assert [text for text, _ in drawn.ticks("x")] == ["1", "2", "3"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [r"$\frac{1}{$ $x_1$", "東京 مرحبا हिन्दी 🙂", "</text><b>&amp;"])
def test_a_name_in_a_chart_stays_text(name):
    drawn = Drawn(plot_chart, plot(Series(name="s", x=[name], y=[1]), kind="bars", y_label=name))
    assert drawn.texts.count(name) == 2


def test_the_page_is_the_same_each_time_whatever_the_users_matplotlib_settings():
    result = report(full_arm("none", 0.8, 0.9))
    first = result.to_html()
    with mpl.rc_context({"text.usetex": True, "axes.facecolor": "black", "svg.fonttype": "path"}):
        assert result.to_html() == first
        assert mpl.rcParams["svg.fonttype"] == "path"


def test_a_chart_keeps_nothing_of_the_one_before():
    lines = plot(Series(name="s", x=[1, 2], y=[-1, 2]))
    with drawing() as canvas:
        roc_chart(canvas, arm(findings=[membership()]), QUESTIONS["membership"])
        second = plot_chart(canvas, lines)
    first = Drawn(plot_chart, lines).chart
    assert re.sub(r"m\w{10}", "", second.svg) == re.sub(r"m\w{10}", "", first.svg)
    assert second.legend == []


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
    html = report(*fifty_arms().arms[:4]).to_html()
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
        "Reconstruction was not asked",
        "A server that alters the model",
        "Collusion",
        "f00d" * 16,
    ):
        assert expected in text
