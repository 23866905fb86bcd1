"""Small audits for tests, run in this process on a cache that all tests share."""

import json

import pytest

import fedaudit
from fedaudit.audit.plan import make_plan
from fedaudit.cli.app import main
from fedaudit.jobs.cache import Cache


def tiny_spec(**tables):
    """A spec on 300 digits that trains in a blink. A given table is merged over the default."""
    spec = {
        "data": {"source": "digits", "limit": 300},
        "model": {"hidden": [16]},
        "federation": {"clients": 3, "rounds": 2, "local_epochs": 2, "learning_rate": 0.01},
    }
    for name, table in tables.items():
        spec[name] = spec[name] | table if name in spec else table
    return spec


def audit(spec):
    return fedaudit.run(spec, workers=1)


def plan(spec):
    return make_plan(spec, Cache().data_folder)


def faults_of(spec):
    """The faults of a spec, its data and its model, as text."""
    with pytest.raises(fedaudit.InputError) as caught:
        plan(spec)
    return [str(fault) for fault in caught.value.faults]


def finding(arm, attack, observer=None, question=None):
    (found,) = [
        f
        for f in arm.findings
        if f.attack == attack and observer in (None, f.observer) and question in (None, f.question)
    ]
    return found


def auc(arm, attack, observer=None):
    return finding(arm, attack, observer).metrics["auc"]


def write_spec(path, spec):
    path.write_text("".join(f"{key} = {_toml(value)}\n" for key, value in spec.items()))
    return path


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def command(capsys, *arguments):
    """The exit status, stdout and stderr of the command line."""
    with pytest.raises(SystemExit) as caught:
        main([str(argument) for argument in arguments])
    captured = capsys.readouterr()
    return caught.value.code or 0, captured.out, captured.err
