"""Planning a site's audit, from its spec and a recording."""

from dataclasses import replace
from pathlib import Path

from fedaudit.audit.plan import Plan, real_run_plan
from fedaudit.audit.sweep import arm_specs
from fedaudit.data.naming import listing
from fedaudit.federation.defense import Defense
from fedaudit.federation.own_loop import load_loop, loop_for, try_loop
from fedaudit.federation.recording.format import tidy_name
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.records import Records
from fedaudit.jobs.runner import Runner
from fedaudit.site.recorded_simulation import simulated_site_records
from fedaudit.site.records import load_site_records, task_and_model
from fedaudit.site.spec import SiteSpec
from fedaudit.sources.recorded.model import FittedModel
from fedaudit.sources.recorded.proof import paid_rounds
from fedaudit.sources.recorded.run import RecordedRun
from fedaudit.sources.recorded.site import Site
from fedaudit.support.errors import InputError
from fedaudit.support.usercode import UserCode, blaming_user_code
from fedaudit.unlearning.settings import UnlearningSettings


def open_site(recording: Recording, spec: SiteSpec, store: Path, name: str | None = None) -> Site:
    """Read one site's records, into the folder `store`, and pair its model with the recording."""
    index = _index(recording, name or spec.site.name, "--name" if name else "site.name")
    if spec.site.ledger:  # A wrong one is refused before any record is read.
        paid_rounds(spec.base, spec.site.ledger, recording.manifest.sites[index])
    loop = _own_loop(spec)
    if recording.manifest.source == "simulation":
        dataset = simulated_site_records(spec, recording, index, store)
    else:
        dataset = load_site_records(spec, recording.manifest.sites[index], store)
    dataset, model = task_and_model(spec, dataset)
    fitted = FittedModel.of(model, recording, spec.federation.local_layers)
    training = spec.federation if "federation" in spec.model_fields_set else None
    if training:
        loop = loop_for(loop, fitted.factory, training)
    stacks = _client_defenses(spec)
    return Site(
        recording, index, dataset, fitted, spec.site, training, stacks, spec.seed, spec.base, loop
    )


def plan_site(site: Site, spec: SiteSpec, runner: Runner, device: str = "cpu") -> Plan:
    """Inspect the recording, test the spec against it, and plan the site's audit."""
    if loop := site.recipe().own_loop:
        try_loop(loop, site.model.factory, Records.of(site.dataset, site.dataset.train))
    spec = spec.model_copy(update={"membership": spec.attacking})
    if site.asked_to_forget and spec.table(UnlearningSettings) is None:
        spec = spec.model_copy(update={"unlearning": UnlearningSettings()})
    with blaming_user_code():
        run = RecordedRun.open(site, runner, device)
    plan = real_run_plan(spec, run, run.defense_name, {"site": site.name})
    return replace(plan, sites=site.recording.site_count)


def _own_loop(spec: SiteSpec) -> UserCode | None:
    train = spec.federation.train
    return None if train is None else load_loop(train, spec.base)


def _index(recording: Recording, name: str | None, place: str) -> int:
    if name is not None:
        return recording.site_index(tidy_name(name), place)
    if recording.manifest.share_of is None:
        remedy = f"Set it, or --name, to one of: {listing(recording.manifest.sites)}"
        raise InputError.at(place, "it is missing, and the recording is not one site's", remedy)
    return recording.manifest.share_of


def _client_defenses(spec: SiteSpec) -> tuple[tuple[Defense, ...], ...]:
    """Return no defence, and then each stack of the spec that changes what a client does."""
    stacks: dict[tuple[str, ...], tuple[Defense, ...]] = {}
    for arm in arm_specs(spec.model_copy(update={"sweep": {}})):
        own = tuple(d for d in arm.defenses if d.changes_training and not d.changes_aggregation)
        stacks.setdefault(tuple(defense.fingerprint for defense in own), own)
    return tuple(stacks.values())
