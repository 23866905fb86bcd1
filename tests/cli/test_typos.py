"""A slip in a command or a spec is refused at once, with one suggestion."""

import subprocess
import sys

from fedaudit.defenses.keys import DEFENSE_KEYS
from fedaudit.defenses.registry import DEFENSES
from tests.helpers import command, write_spec


def test_a_mistyped_command_gets_one_suggestion(capsys):
    status, _, errors = command(capsys, "inti")
    assert (status, errors.count("Did you mean 'init'?")) == (2, 1)


def test_the_typos_of_a_spec_are_listed_before_pytorch_is_imported(tmp_path):
    tables = {
        "data": {"source": "absent.csv"},
        "federation": {"roudns": 3},
        "defenses": [{"name": "dp-sgd", "epsilom": 1, "also": [{"name": "central_dp"}]}],
    }
    program = (
        "import atexit, sys; from fedaudit.cli.app import main\n"
        "atexit.register(lambda: print({'torch', 'pandas', 'scipy'} & set(sys.modules)))\n"
        "main(sys.argv[1:])"
    )
    arguments = "run", write_spec(tmp_path / "spec.toml", tables), "--out", tmp_path / "out"
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "set()\n")
    assert [line.split(": ")[1] for line in done.stderr.splitlines()] == [
        "federation.roudns",
        "defenses[0].epsilom",
        "defenses[0].also[0].name",
        "data.source",
    ]


def test_the_table_of_keys_is_that_of_the_defences():
    declared = {name: set(defense.model_fields) for name, defense in DEFENSES.items()}
    assert {name: set(keys) for name, keys in DEFENSE_KEYS.items()} == declared
