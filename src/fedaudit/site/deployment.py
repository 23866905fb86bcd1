"""The files with which the sites deploy a private training that `recommend` chose."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import tomli_w

from fedaudit.audit.recommend import SCREENING_REFERENCES
from fedaudit.audit.remedies import SpecChange
from fedaudit.audit.spec import Spec
from fedaudit.data.tables.inputs_file import INPUTS_FILE
from fedaudit.questions.arm import questions_of
from fedaudit.questions.registry import QUESTIONS
from fedaudit.site.prepare import write_inputs
from fedaudit.support.errors import InputError
from fedaudit.support.outputs import FileKind
from fedaudit.support.paths import moved

FOLDER, GUIDE = "deploy", "README.md"
_SITE, _OWN_NOISE, _INPUTS = "site.toml", "site-own-noise.toml", "inputs.json"
_SITE_SPEC, _GUIDE = FileKind("site's spec"), FileKind("guide to deploying")
_KINDS = {_SITE: _SITE_SPEC, _OWN_NOISE: _SITE_SPEC, _INPUTS: INPUTS_FILE, GUIDE: _GUIDE}
_OF_A_SIMULATION = {
    "data": ("limit",),
    "federation": ("partition", "alpha", "counts", "records_per_client"),
    "membership": ("candidates",),
    "policy": ("arm",),
}

_STEPS = """\
# Deploying the choice

Each site trains by {change}.

1. Give each site a copy of this folder, and have it put its own records there as `{source}`.
   Any other file that `site.toml` names has to be at the site too.
2. Add the lines below to its client, and run {rounds} rounds of plain federated averaging among
   {clients} sites. Send no metric that `site.released_metrics` does not list.
3. Each site runs `fedaudit site RECORDING site.toml --out result.json`, with its `--name` if the
   recording is the server's. `fedaudit merge` joins the results into the report to sign.

The ledger refuses to spend more than the `budget`. Keep it, since a later run adds to it. Each
site plans for {size:,} {unit}, and the ε holds whatever number it really has.

## Every client

```python
site = fedaudit.prepare("site.toml")
trainer = fedaudit.PrivateTrainer("site.toml", budget={budget})
```

## A Flower client

In `fit`, once the server's weights are in `site.model`:

```python
weight = trainer.train(site.model, site.train_set, groups=site.groups)
return [array.cpu().numpy() for array in site.model.state_dict().values()], weight, {{}}
```

With the Message API, reply with `MetricRecord({{"num-examples": weight}})`. To record the run at
the site, put `fedaudit.flower.SiteRecorder("recordings", sites={clients})` last in the `mods`.

## An NVFlare client

```python
site.model.load_state_dict(flare.receive().params)
weight = trainer.train(site.model, site.train_set, groups=site.groups)
meta = {{"NUM_STEPS_CURRENT_ROUND": weight}}
flare.send(flare.FLModel(params=site.model.state_dict(), meta=meta))
```
"""
_SHARING = """\
## Secure aggregation

Each site adds only its share of the noise, so the server must see nothing but the sum of all the
sites. In Flower, put `secaggplus_mod` first in each client's `mods`, and have the server run:

```python
SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=1.0, max_weight={size})
```

Without secure aggregation, as in NVFlare, use `site-own-noise.toml` as `site.toml`, with the
rounds that it names and a `budget` of {budget}. Each site then adds all the noise itself.
"""
_AVERAGING = """\
## The model to serve

For `{spec}`, keep the global weights of the last {last} rounds, and serve their mean. That
spends no privacy.

```python
served = [numpy.mean(arrays, axis=0) for arrays in zip(*last_global_weights)]
```
"""


def check_deployment(out: Path, inputs: Collection[Path]) -> None:
    """Raise `InputError` unless the files for the sites may be written into this report."""
    for name, kind in _KINDS.items():
        kind.check(out / FOLDER / name, inputs)


def remove_deployment(out: Path) -> None:
    """Remove the files of an earlier search, which the report no longer backs."""
    if (folder := out / FOLDER).is_dir():
        for name, kind in _KINDS.items():
            kind.remove(folder / name)
        with suppress(OSError):  # The user has put something of their own there.
            folder.rmdir()


def write_deployment(
    spec: Spec,
    chosen: Path,
    clients: int,
    seed: int,
    change: SpecChange,
    own_noise: SpecChange | None,
) -> None:
    """Write the sites' spec, the inputs of a table and a guide, in a folder beside the chosen spec.

    Args:
        spec: The spec that the search began with.
        chosen: The file of the chosen spec.
        clients: The number of sites.
        seed: The chosen spec's seed, which decides the held-out records.
        change: The private training to deploy.
        own_noise: Where that shares its noise, the one for a framework with no secure aggregation.
    """
    folder, has_inputs = chosen.parent / FOLDER, False
    if spec.data.inputs is None:
        with suppress(InputError):  # Only a table in a file has inputs to agree on.
            has_inputs = bool(write_inputs(chosen, folder / _INPUTS))
    ways = {_SITE: change} | ({_OWN_NOISE: own_noise} if own_noise else {})
    specs = {}
    for name, way in ways.items():
        tables = _site_tables(spec, way.applied_to(spec, seed), clients)
        specs[name] = tables = moved(tables, spec.base, folder)
        tables["data"]["source"] = PurePosixPath(tables["data"]["source"].replace("\\", "/")).name
        if has_inputs:
            tables["data"]["inputs"] = _INPUTS
        _SITE_SPEC.write(folder / name, f"{tomli_w.dumps(tables)}\n# {_SITE_SPEC.seal}\n".encode())
    guide = "\n".join([*_sections(change, specs), f"<!-- {_GUIDE.seal} -->\n"])
    _GUIDE.write(folder / GUIDE, guide.encode())


def _site_tables(spec: Spec, tables: dict[str, Any], clients: int) -> dict[str, Any]:
    """Return a simulation's tables as the spec of one real site."""
    asked = [name for name in questions_of(spec) if "recording" in QUESTIONS[name].sources]
    asked = [name for name in dict.fromkeys(["membership", *asked]) if name != "unlearning"]
    assert spec.policy
    limits = spec.policy.for_questions(asked).model_dump(exclude_defaults=True, exclude_none=True)
    kept = ("seed", "task", "data", "model", "federation", "defenses", *asked)
    site = {name: tables[name] for name in kept if name in tables}
    site["federation"]["clients"] = clients
    site["membership"] = site.get("membership", {}) | {"reference_models": SCREENING_REFERENCES}
    site["policy"] = limits
    site["site"] = {"ledger": "site.ledger", "counts_records": False}
    for name, keys in _OF_A_SIMULATION.items():
        site[name] = {key: value for key, value in site[name].items() if key not in keys}
    return site


def _sections(change: SpecChange, specs: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    tables = specs[_SITE]
    federation, (defense,) = tables["federation"], tables["defenses"]
    yield _STEPS.format(
        change=change,
        source=tables["data"]["source"],
        rounds=federation["rounds"],
        clients=federation["clients"],
        size=defense["planned_size"],
        unit="groups" if tables["data"].get("group") else "records",
        budget=defense["epsilon"],
    )
    if other := specs.get(_OWN_NOISE):
        yield _SHARING.format(size=defense["planned_size"], budget=other["defenses"][0]["epsilon"])
    for name, own in specs.items():
        if last := own["federation"].get("average_last"):
            yield _AVERAGING.format(spec=name, last=last)
