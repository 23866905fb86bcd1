"""The part of a spec that a site's trainer reads."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

from fedaudit.data.toml_file import read_toml
from fedaudit.federation.settings import FederationSettings
from fedaudit.privacy.plan import PrivateSettings
from fedaudit.support.documents import plain_document, validated
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults
from fedaudit.tasks.settings import TaskSettings

_NAME = "dp-sgd"
_ELSEWHERE = ("central-dp", "global-dp", "metric-privacy", "confidence-clipping")
"""The defences that leave a site's training as it is."""


@dataclass(frozen=True)
class TrainerSpec:
    federation: FederationSettings
    privacy: PrivateSettings
    task: TaskSettings
    base: Path
    """The folder that the spec's paths are relative to."""
    names_groups: bool
    """Whether the spec has `data.group`."""
    site: str | None
    ledger: Path | None

    @classmethod
    def read(cls, source: str | PathLike[str] | Mapping[str, Any]) -> Self:
        """Read a TOML file, or its tables as a mapping. Raise `InputError` with all its faults."""
        if isinstance(source, Mapping):
            tables, base = plain_document(source), Path.cwd()
        elif isinstance(source, str | PathLike):
            tables, base = read_toml(Path(source)), Path(source).absolute().parent
        else:
            raise InputError.at("spec", f"it is a {type(source).__name__}", "Give a path or a dict")
        faults: list[Fault] = []
        with collect_into(faults):
            if "federation" not in tables:
                remedy = "Give the run's rounds, batch_size, optimizer and learning_rate"
                raise InputError.at("federation", "it is missing", remedy)
            federation = validated(FederationSettings, tables["federation"], "federation")
        with collect_into(faults):
            privacy = validated(PrivateSettings, *_private_table(tables.get("defenses", [])))
        with collect_into(faults):
            task = validated(TaskSettings, tables.get("task", {}), "task")
        raise_faults(faults)
        name, ledger = (_text(tables, "site", key) for key in ("name", "ledger"))
        grouped = isinstance(data := tables.get("data"), Mapping) and bool(data.get("group"))
        path = base / Path(ledger).expanduser() if ledger else None
        spec = cls(federation, privacy, task, base, grouped, name, path)
        raise_faults([*spec._faults(), *_sweep_faults(tables.get("sweep"))])
        return spec

    def _faults(self) -> Iterator[Fault]:
        federation, privacy = self.federation, self.privacy
        if privacy.noise_multiplier == 0:
            cause = "it is 0, and clipping alone guarantees nothing"
            yield Fault("noise_multiplier", cause, "Give a larger one, or epsilon")
        if federation.class_weights == "balanced":
            cause = "balanced weights are counted on the records, which no noise covers"
            yield Fault("federation.class_weights", cause, "Give the weights as a list")
        is_counted = "clients" in federation.model_fields_set
        if privacy.shared_noise and not is_counted:
            cause = "it is missing, and each site's share of the noise depends on it"
            yield Fault("federation.clients", cause, "Give the number of sites")
        yield from privacy.sharing_faults(federation, federation.clients)


def _private_table(defenses: object) -> tuple[dict[str, Any], str]:
    """Return the keys of the one `dp-sgd` among the defences, and its place."""
    stacks = [[table, *_tables(table.get("also"))] for table in _tables(defenses)]
    found = [(n, own) for n, stack in enumerate(stacks) for own in stack if _is_private(own)]
    if len(found) != 1:
        cause = f"{len(found) or 'none'} of them are {_NAME}, and the trainer needs one"
        remedy = f'Give one [[defenses]] table with name = "{_NAME}" and an epsilon'
        raise InputError.at("defenses", cause, remedy)
    index, table = found[0]
    for other in stacks[index]:
        if other is not table and (name := other.get("name")) not in _ELSEWHERE:
            cause = f"the trainer applies {_NAME} alone, and would leave out '{name}'"
            remedy = "Remove it. For l2, set federation.weight_decay"
            raise InputError.at(f"defenses[{index}]", cause, remedy)
    keys = {key: value for key, value in table.items() if key not in ("name", "label", "also")}
    return keys, f"defenses[{index}]"


def _is_private(table: Mapping[str, Any]) -> bool:
    return table.get("name") == _NAME


def _tables(value: object) -> list[Mapping[str, Any]]:
    listed = value if isinstance(value, list) else [value]
    return [table for table in listed if isinstance(table, Mapping)]


def _text(tables: Mapping[str, Any], table: str, key: str) -> str | None:
    value = own.get(key) if isinstance(own := tables.get(table), Mapping) else None
    if not isinstance(value, str | None):
        raise InputError.at(f"{table}.{key}", f"it is {value!r}", "Give text, in quotes")
    return value


def _sweep_faults(sweep: object) -> Iterator[Fault]:
    keys = sweep if isinstance(sweep, Mapping) else ()
    if any(str(key).startswith(("federation", "defenses")) for key in keys):
        yield Fault("sweep", "a real run has one value for each key", "Choose one, and remove it")
