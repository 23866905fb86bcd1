"""Results made by hand, so that each test states the figures that it is about."""

import io
import re
from html.parser import HTMLParser

from rich.console import Console

from fedaudit.audit.stored import upgraded
from fedaudit.federation.guarantee import OBSERVERS, Guarantee
from fedaudit.questions.results import (
    ArmResult,
    Cell,
    Control,
    Finding,
    Part,
    Provenance,
    RocCurve,
)
from fedaudit.report.report import Report
from fedaudit.report.terminal import print_summary
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Plot, Series, Table

POLICY = {"max_auc": 0.6, "max_tpr_at_1pct_fpr": 0.05, "observers": list(OBSERVERS)}
HOSTILE = "=1+1</title></svg><script>alert(1)</script><img src=//x>[b]|*a*\x1b[2J\n\u202e@all"


def about(value, margin=0.02):
    return Estimate(value, max(value - margin, 0.0), min(value + margin, 1.0))


def membership(attack="lira", observer="outsider", auc=0.5, rate=0.01, margin=0.02, **more):
    tpr = Estimate(None, None, None, needs=100) if rate is None else about(rate, margin)
    fpr = [0.0, 0.001, 0.01, 0.1, 0.5, 1.0]
    return Finding(
        **{
            "question": "membership",
            "observer": observer,
            "attack": attack,
            "metrics": {"auc": about(auc, margin), "tpr_at_1pct_fpr": tpr},
            "members": 1000,
            "non_members": 1000,
            "roc": RocCurve(fpr=fpr, tpr=[rate ** (1 / auc - 1 + 1e-9) for rate in fpr]),
            **more,
        }
    )


def participation(auc, observer="participant", target="north"):
    return Finding(
        question="participation",
        observer=observer,
        attack="noise-scale",
        target=target,
        metrics={"auc": about(auc, 0.05)},
        unit="trial",
        members=200,
        non_members=200,
    )


def unlearning(attack, asr, observer="server", prior=0.1, **more):
    lead = Estimate(asr - prior, asr - prior - 0.08, asr - prior + 0.08)
    return Finding(
        question="unlearning",
        observer=observer,
        attack=attack,
        metrics={"asr": about(asr, 0.05), "asr_over_prior": lead},
        unit="trial",
        members=100,
        **more,
    )


def part(name, auc, margin=0.04, rate=0.01, **more):
    metrics = {"auc": about(auc, margin), "tpr_at_1pct_fpr": about(rate)}
    return Part(name=name, metrics=metrics, members=200, non_members=200, **more)


def arm(defense="none", findings=(), accuracy=0.9, verdict=None, strength=None, **more):
    """Each observer with a finding gets the arm's verdict. `strength` sweeps the noise."""
    asked = dict.fromkeys((one.question, one.observer) for one in findings if not one.is_baseline)
    noise = {} if strength is None else {"noise_multiplier": strength}
    swept = more.pop("settings", {}) | {f"defenses.{key}": value for key, value in noise.items()}
    return ArmResult(
        **{
            "defense": defense,
            "settings": swept,
            "defense_settings": [] if defense == "none" else [{"name": defense, **noise}],
            "verdict": verdict,
            "cells": [Cell(question=q, observer=o, verdict=verdict) for q, o in asked],
            "accuracy": about(accuracy),
            "guessing_accuracy": 0.1,
            "findings": list(findings),
            **more,
        }
    )


def report(*arms, **more):
    """It has the verdict of the first arm that decides, and a policy if any arm has a verdict."""
    made = Report(
        **{
            "verdict": next((one.verdict for one in arms if one.decides), None),
            "policy": POLICY if any(one.verdict for one in arms) else None,
            "arms": list(arms),
            "provenance": Provenance(
                spec={"seed": 0, "data": {"source": "digits"}},
                versions={"fedaudit": "0.1.0"},
                data_fingerprint="f00d" * 16,
            ),
            **more,
        }
    )
    return Report.of(upgraded(made))


def full_arm(defense, auc, accuracy, name="north", **more):
    """With all three questions, and an exhibit of each kind. `name` stands wherever text can."""
    series = [
        Series(name=name, x=[1, 2, 3], y=[0.2, 0.6, accuracy]),
        Series(name="b", x=[1], y=[0]),
    ]
    bars = Series(name=name, x=[name, "b", "c"], y=[3, -1, 0.5], marked=[0])
    exhibits = [
        Plot(id="learning", title=name, x_label=name, y_label=name, series=series),
        Plot(id="scores", kind="bars", title="Scores", x_label="", y_label=name, series=[bars]),
        Table(id="t", title=name, caption=name, columns=[name, "n"], rows=[[name, about(0.5)]]),
    ]
    parts = {"clients": [part(name, auc + 0.08), part("south", auc)], "classes": [part(name, auc)]}
    findings = [
        membership("loss", auc=0.52),
        membership(auc=auc, rate=(auc - 0.49) / 2, details={name: 1.5}, covers=name, **parts),
        membership("update-alignment", "server", auc=auc + 0.02),
        Finding(question="membership", observer="participant", attack=name, skipped=name),
        participation(auc + 0.1, target=name),
        unlearning("ulia", auc),
        unlearning("prior", 0.1, "participant", is_baseline=True),
    ]
    held = Guarantee(3.0, 1e-5, "client", "replace", ("outsider", "participant"), (name,))
    return arm(
        defense,
        findings,
        accuracy,
        "pass" if auc < 0.55 else "fail",
        guarantee=held if defense == "central-dp" else None,
        no_guarantee=name,
        controls=[Control(question="membership", kind="negative", held=True, detail=name)],
        exhibits=exhibits,
        **more,
    )


def fifty_arms():
    arms = []
    for aggregator in ("fedavg", "fedavgm", "fedprox", "fedadam", "fedyogi"):
        swept = {"federation.aggregator": aggregator}
        arms.append(full_arm("none", 0.8, 0.9, settings=swept))
        arms += [
            full_arm(
                defense,
                0.51 + 0.2 / (1 + noise * (12 - 4 * rank)),
                0.9 - noise * (0.6 + 0.05 * rank),
                settings=swept,
                strength=noise,
                decides=rank == 0,
            )
            for rank, defense in enumerate(("central-dp", "global-dp", "metric-privacy"))
            for noise in (0.1, 0.5, 1.0)
        ]
    return report(*arms)


def hostile(source="simulation"):
    said = {"reasons": [HOSTILE], "warnings": [HOSTILE]}
    swept = {"settings": {"site": HOSTILE}, "gaps": [HOSTILE], **said}
    return report(
        full_arm("none", 0.8, 0.9, HOSTILE, **swept),
        full_arm(HOSTILE, 0.7, 0.8, HOSTILE, decides=True, refutations=[HOSTILE], **swept),
        source=source,
        group_name=HOSTILE,
        provenance=Provenance(spec={HOSTILE: {HOSTILE: HOSTILE}}, versions={HOSTILE: HOSTILE}),
        **said,
    )


def printed(result, encoding="utf-8", width=80, details=True):
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    print_summary(result, Console(file=file, width=width), details=details)
    file.seek(0)
    return file.read()


class Page(HTMLParser):
    """The elements and the text of a page, as a browser would split them."""

    def __init__(self, html):
        super().__init__()
        self.elements, self._pieces = [], []
        self.feed(re.sub(r"<style>.*?</style>", "", html, flags=re.DOTALL))
        self.text = " ".join("".join(self._pieces).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self._pieces.append(data)
