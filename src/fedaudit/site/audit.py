"""The audit of one site, and the result that it may send."""

from dataclasses import dataclass

import numpy as np
from pydantic import JsonValue

from fedaudit.audit.plan import Plan
from fedaudit.audit.run import run_audit
from fedaudit.data.partition import PartitionSettings
from fedaudit.jobs.runner import Runner
from fedaudit.questions.unlearning.recorded import RANKING
from fedaudit.site.opening import plan_site
from fedaudit.site.result import SiteResult
from fedaudit.site.spec import SiteSpec
from fedaudit.site.suppression import for_sending
from fedaudit.sources.recorded.run import RecordedRun
from fedaudit.sources.recorded.site import Site
from fedaudit.support.exhibits import Table
from fedaudit.support.paths import without_folders

_DIGEST_LENGTH = 16
_UNUSED_TABLES = {"repeats", "sweep", "epsilon_audit"}
_PREPROCESSING = {"image_size", "channels", "window", "slices", "standardize", "max_tokens"}
_OF_A_SIMULATION = {*PartitionSettings.model_fields, "rounds", "topology"}
_NO_REQUEST = (
    "The policy limits unlearning, and no round is marked as this site's request to forget, so "
    "that limit was not tested."
)


@dataclass(frozen=True)
class SiteAudit:
    plan: Plan
    result: SiteResult
    notes: list[str]
    """For the site's eyes only: they may count a few records, or name a rare class."""
    tables: list[Table]
    """The check of the server's claim, and ULIA's rankings, which the result may withhold."""


def audit_site(site: Site, spec: SiteSpec, runner: Runner, device: str = "cpu") -> SiteAudit:
    """Audit a recorded run at one site, and cut the result down to what may leave it."""
    plan = plan_site(site, spec, runner, device)
    audited, manifest = run_audit(plan, runner, device), site.recording.manifest
    (arm,) = audited.arms
    tables = [exhibit for exhibit in arm.exhibits if isinstance(exhibit, Table)]
    if not spec.site.share_ranking:
        kept = [exhibit for exhibit in arm.exhibits if not exhibit.id.startswith(RANKING)]
        arm = arm.model_copy(update={"exhibits": kept})
    if _limits_unlearning(spec) and "unlearning" not in plan.arms[0].arm.questions:
        arm = arm.model_copy(update={"warnings": [*arm.warnings, _NO_REQUEST]})
    result = SiteResult(
        site=site.name,
        run=manifest.run,
        models=site.recording.run_digest,
        rounds=manifest.rounds_run,
        sites=list(manifest.sites),
        site_count=site.recording.site_count,
        policy=audited.policy and audited.policy | {"arm": None},
        group_name=audited.group_name,
        data_kind=audited.provenance.data_kind,
        reference_models=spec.attacking.reference_models,
        min_cell=spec.site.min_cell,
        versions=audited.provenance.versions,
        settings=_settings(spec) | _agreed_inputs(spec, site),
        received=_received(site),
        noise_in_sum=_noise_in_sum(plan),
        audit=for_sending(
            arm, spec.site.min_cell, hides_chance=_has_few_outside_the_largest_class(site)
        ),
    )
    notes = audited.warnings
    if manifest.source != "simulation":
        unused = sorted(spec.model_fields_set & _UNUSED_TABLES)
        notes = [*notes, *(f"The audit of a recording has no use for '{key}'." for key in unused)]
    return SiteAudit(plan, without_folders(result, spec, spec.base), notes, tables)


def _noise_in_sum(plan: Plan) -> tuple[float, float] | None:
    run = plan.arms[0].arm.real_run
    return run.proof.noise_in_sum if isinstance(run, RecordedRun) and run.proof else None


def _limits_unlearning(spec: SiteSpec) -> bool:
    return spec.policy is not None and "max_asr_over_prior" in spec.policy.model_fields_set


def _has_few_outside_the_largest_class(site: Site) -> bool:
    dataset = site.dataset
    held_out = dataset.labels[dataset.test]
    others = dataset.units[dataset.test][held_out != np.bincount(held_out).argmax()]
    return site.model.factory.task.has_classes and len(np.unique(others)) < site.settings.min_cell


def _agreed_inputs(spec: SiteSpec, site: Site) -> dict[str, JsonValue]:
    """Name the inputs file by a digest, so that a merge shows which sites had another."""
    encoding = site.dataset.encoding
    return {"data.inputs": encoding.digest[:12]} if spec.data.inputs and encoding else {}


def _settings(spec: SiteSpec) -> dict[str, JsonValue]:
    """Describe how the site prepares its records and trains, by dotted key and naming no record."""
    tables = {
        "task": spec.task.model_dump(mode="json"),
        "data": spec.data.model_dump(mode="json", include=_PREPROCESSING),
        "model": spec.model.model_dump(mode="json", exclude={"weights"}),
        "federation": spec.federation.model_dump(mode="json", exclude=_OF_A_SIMULATION),
    }
    flat = {f"{name}.{key}": value for name, own in tables.items() for key, value in own.items()}
    defenses: JsonValue = [dict(table) for table in spec.defenses] or None
    return {
        key: value for key, value in (flat | {"defenses": defenses}).items() if value is not None
    }


def _received(site: Site) -> dict[int, str]:
    """Return a digest of each model that the site got. Only its own recording can tell."""
    entries = site.recording.entries if site.recording.manifest.recorded_by == "site" else ()
    return {
        entry.number: entry.before.sha256[:_DIGEST_LENGTH] for entry in entries if entry.updates
    }
