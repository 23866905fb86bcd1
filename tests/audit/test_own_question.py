"""A question from outside the package, through the spec, the verdict and every kind of report."""

import json
from dataclasses import dataclass

import numpy as np
import pytest

import fedaudit
from fedaudit.cli.schema import schema_text
from fedaudit.federation.records import Records
from fedaudit.questions.registry import QUESTIONS
from fedaudit.stats.rates import proportion
from tests.checks.case import Case
from tests.helpers import command, faults_of, finding, plan, tiny_spec, write_spec


class MajoritySettings(fedaudit.Settings):
    trials: int = 4


@dataclass(frozen=True, eq=False)
class GuessMajorities(fedaudit.Job):
    """The server guesses each client's commonest class from its first update's last bias."""

    recipe: object
    clients: tuple
    seed: int

    def run(self, inputs, device):
        clients = [Records.of(self.recipe.dataset, rows) for rows in self.clients]
        round_ = next(iter(self.recipe.simulator(clients, self.seed, device)))
        guesses = (round_.sent - round_.before)[:, -10:].argmax(dim=1).numpy()
        return {"right": guesses == [np.bincount(own.labels).argmax() for own in clients]}

    def effort(self):
        return fedaudit.Effort(self.recipe, federations=1)


class MajorityGame(fedaudit.Game):
    def __init__(self, arm, settings):
        clients = tuple(arm.partition.records)
        self._jobs = [GuessMajorities(arm.recipe, clients, n) for n in range(settings.trials)]

    def jobs(self):
        return self._jobs

    def judge(self, outputs):
        right = np.concatenate([outputs[job]["right"] for job in self._jobs])
        finding = fedaudit.Finding(
            question="majority",
            observer="server",
            attack="largest-bias",
            metrics={"hits": proportion(right)},
            unit="trial",
        )
        interval = {"hits": lambda confidence: proportion(right, confidence=confidence)}
        return fedaudit.Judgement.of(finding, interval, len(right))


@pytest.fixture
def majority():
    hits = fedaudit.Metric("hits", "Hit rate", 0.1, fedaudit.Limit("max_hits", "For majority."))
    wording = "Which class is a site's commonest?"
    fedaudit.register_question(
        fedaudit.Question("majority", wording, MajoritySettings, ("server",), (hits,), MajorityGame)
    )
    yield
    del QUESTIONS["majority"]


def spec(**policy):
    federation = {"partition": "dirichlet", "alpha": 0.02, "optimizer": "sgd", "clients": 8}
    return tiny_spec(federation=federation, majority={"trials": 8}, policy=policy)


def test_it_appears_in_the_spec_the_verdict_and_the_reports(majority, tmp_path, capsys):
    assert "max_hits" in schema_text("spec")
    path = write_spec(tmp_path / "spec.toml", spec(max_hits=0.3))
    assert fedaudit.load_spec(path).majority.trials == 8
    status, shown, _ = command(
        capsys, "run", path, "--out", tmp_path / "out", "--workers", 1, "--details"
    )
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert (status, report["verdict"], report["policy"]["max_hits"]) == (3, "fail", 0.3)
    (arm,) = report["arms"]
    (cell,) = arm["cells"]
    assert (cell["question"], cell["observer"], cell["verdict"]) == ("majority", "server", "fail")
    assert "Majority: the Hit rate of the server's largest-bias attack" in report["reasons"][0]
    for text in (shown, (tmp_path / "out" / "report.html").read_text()):
        assert "commonest?" in text
        assert "largest-bias" in text


def case_asking(source, folder):
    case = Case(source, folder)
    case.tables["majority"] = {"trials": 2}
    case.tables["membership"]["reference_models"] = 0
    case.tables["policy"]["max_hits"] = 0.3
    return case.audit()


def test_it_is_judged_at_a_site_with_no_further_code(majority, tmp_path):
    arm = case_asking("recording", tmp_path)
    (cell,) = [cell for cell in arm.cells if cell.question == "majority"]
    assert (cell.observer, cell.verdict is None) == ("server", False)
    assert finding(arm, "largest-bias").metrics["hits"].value is not None


def test_a_finished_model_cannot_show_it_and_so_does_not_pass(majority, tmp_path):
    arm = case_asking("model", tmp_path)
    (cell,) = [cell for cell in arm.cells if cell.question == "majority"]
    assert (cell.verdict, cell.answer) == ("inconclusive", "not-tested")
    assert arm.failed("question-testable")


def test_its_limit_has_a_default(majority):
    assert plan(spec()).arms[0].arm.limits("majority") == {"hits": 0.2}


def test_it_can_be_swept_and_its_limit_needs_its_table(majority):
    swept = fedaudit.load_spec(spec(max_hits=0.3) | {"sweep": {"majority.trials": [2, 3]}})
    assert swept.majority.trials == 2
    (fault,) = faults_of(tiny_spec(membership={}, policy={"max_hits": 0.3}))
    assert "it limits majority, which the spec does not ask about" in fault


def test_it_is_unknown_until_it_is_registered():
    assert "majority: there is no such key" in faults_of(spec(max_auc=0.6))[0]
