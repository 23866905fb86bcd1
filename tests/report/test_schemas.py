"""The published schemas."""

import json
import tomllib
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from fedaudit.cli.run import DEMO_SPEC
from tests.helpers import command
from tests.report.results import hostile

ROOT = Path(__file__).parents[2]


def published(name):
    return json.loads((ROOT / "schemas" / f"{name}.schema.json").read_text(encoding="utf-8"))


def faults(name, document):
    return [error.message for error in Draft202012Validator(published(name)).iter_errors(document)]


@pytest.mark.parametrize("name", ["spec", "report"])
def test_the_published_schema_is_current(name, capsys):
    _, out, _ = command(capsys, "schema", name)
    is_current = json.loads(out) == published(name)
    assert is_current, f"Run: fedaudit schema {name} > schemas/{name}.schema.json"
    Draft202012Validator.check_schema(published(name))


def test_reports_fit_their_schema():
    stored = json.loads(Path(__file__).with_name("report-v1.json").read_text(encoding="utf-8"))
    assert faults("report", stored) == faults("report", json.loads(hostile().to_json())) == []
    assert faults("report", stored | {"verdict": "safe"})


def test_the_projects_own_specs_fit_their_schema():
    for path in [
        DEMO_SPEC,
        *ROOT.glob("papers/*/small/*.toml"),
        *ROOT.glob("papers/*/full/*.toml"),
    ]:
        assert faults("spec", tomllib.loads(path.read_text(encoding="utf-8"))) == [], path


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ('defenses = [{name = "central-dp", label = "dp", also = [{name = "mine.py:Own"}]}]', True),
        ('defenses = [{name = "central-dp", noise = 1}]', False),
        ('defenses = [{name = "central-dp", clip_norm = -1}]', False),
        ('defenses = [{name = "centraldp"}]', False),
        ("federation.round = 3", False),
    ],
)
def test_the_spec_schema_knows_each_defences_keys(text, is_valid):
    assert (not faults("spec", tomllib.loads(f'data.source = "digits"\n{text}'))) == is_valid
