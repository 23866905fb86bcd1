"""The audit of one site, from the recording to the result that it may send."""

from dataclasses import dataclass

import numpy as np
from pydantic import JsonValue

from fedaudit.audit.questions import asked as cells_of
from fedaudit.audit.run import arm_result, versions
from fedaudit.data.naming import listing
from fedaudit.data.partition import PartitionSettings
from fedaudit.federation.guarantee import HONEST, Guarantee, NoGuarantee, Observer
from fedaudit.jobs.runner import Runner
from fedaudit.questions.game import CoverageGap, Game, Judgement
from fedaudit.questions.reconstruction.question import ReconstructionSettings
from fedaudit.questions.utility import utility_fields
from fedaudit.site.federations import site_recipe
from fedaudit.site.fit import fit_of
from fedaudit.site.inspection import Inspection
from fedaudit.site.membership import SiteMembershipGame
from fedaudit.site.reconstruction import SiteReconstructionGame
from fedaudit.site.result import SiteResult
from fedaudit.site.site import Site
from fedaudit.site.suppression import for_sending
from fedaudit.support.exhibits import Table
from fedaudit.support.paths import without_folders
from fedaudit.support.usercode import blaming_user_code

_READ_TABLES = {
    "spec_version",
    "seed",
    "task",
    "data",
    "model",
    "federation",
    "defenses",
    "membership",
    "reconstruction",
    "policy",
    "site",
}
_DIGEST_LENGTH = 16
_PREPROCESSING = {"image_size", "channels", "window", "slices", "standardize", "max_tokens"}
_OF_A_SIMULATION = {*PartitionSettings.model_fields, "rounds", "topology"}


@dataclass(frozen=True)
class SiteAudit:
    result: SiteResult
    notes: list[str]
    """For the site's eyes only: they may count a few records, or name a rare class."""
    tables: list[Table]
    """The check of the server's claim, and ULIA's rankings, which the result may withhold."""
    membership: SiteMembershipGame
    reconstruction: SiteReconstructionGame | None


def audit_site(site: Site, runner: Runner, device: str = "cpu") -> SiteAudit:
    spec, manifest = site.spec, site.recording.manifest
    with blaming_user_code():
        seen, fit = Inspection(site, device), fit_of(site, runner)
        game, rebuilding = SiteMembershipGame(seen, fit.defenses), None
        if settings := spec.table(ReconstructionSettings):
            rebuilding = SiteReconstructionGame(seen, settings, fit.defenses)
    games: list[Game] = [game, *filter(None, [rebuilding])]
    outputs = runner.run(job for each in games for job in each.jobs())
    judgement = Judgement(warnings=[seen.tampering] if seen.tampering else [])
    judgement.extend(fit.judgement)
    with blaming_user_code():
        for each in games:
            judgement.extend(each.judge(outputs))
            judgement.warnings += each.warnings()
    judgement.extend(seen.claim.judge())
    asked: list[tuple[str, Observer]] = [("membership", observer) for observer in HONEST]
    if rebuilding:
        served = spec.model_copy(update={"federation": site_recipe(site, ()).federation})
        asked += [cell for cell in cells_of(served) if cell[0] == "reconstruction"]
        doubts = [*(gap.reason for gap in fit.judgement.gaps), *filter(None, [seen.tampering])]
        judgement.gaps += [CoverageGap("reconstruction", "participant", why) for why in doubts]
    if any(entry.unlearning == site.index for entry in site.recording.entries):
        asked += [("unlearning", "participant"), ("unlearning", "server")]
        judgement.extend(_unlearning(seen.rankings, spec.site.share_ranking))
    claimed, dataset = seen.claim.guarantee(), site.dataset
    held_out = dataset.labels[dataset.test]
    groups = None if dataset.groups is None else dataset.groups[dataset.test]
    others = dataset.units[dataset.test][held_out != np.bincount(held_out).argmax()]
    is_cell_small = seen.network.task.has_classes and len(np.unique(others)) < spec.site.min_cell
    judgement.warnings += _warnings(site, claimed)
    arm = arm_result(
        judgement,
        spec.policy,
        asked,
        site.recording.site_count,
        [claimed] if isinstance(claimed, Guarantee) else claimed,
        dataset,
        defense=manifest.claim.mechanism if manifest.claim else "none",
        settings={"site": site.name},
        decides=True,
        **utility_fields(seen.network.task, seen.held_out_outcomes[None], groups),
    )
    result = SiteResult(
        site=site.name,
        run=manifest.run,
        models=site.recording.run_digest,
        rounds=manifest.rounds_run,
        sites=list(manifest.sites),
        site_count=site.recording.site_count,
        policy=spec.policy.model_copy(update={"arm": None}) if spec.policy else None,
        group_name=spec.data.group,
        reference_models=spec.attacking.reference_models,
        min_cell=spec.site.min_cell,
        versions=versions(),
        settings=_settings(site),
        received=_received(site),
        audit=for_sending(arm, spec.site.min_cell, hides_chance=is_cell_small),
    )
    shown = [*seen.claim.judge().exhibits, *seen.rankings.exhibits]
    tables = [exhibit for exhibit in shown if isinstance(exhibit, Table)]
    notes = [*dataset.warnings, *site.notes, *_unused(site)]
    return SiteAudit(without_folders(result, spec, spec.base), notes, tables, game, rebuilding)


def _settings(site: Site) -> dict[str, JsonValue]:
    """How the site prepares its records and trains, by dotted key. Nothing names a record."""
    spec = site.spec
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
    """A server's recording shows every site the same models, so only a site's own can tell."""
    entries = site.recording.entries if site.recording.manifest.recorded_by == "site" else ()
    return {
        entry.number: entry.before.sha256[:_DIGEST_LENGTH] for entry in entries if entry.updates
    }


def _unlearning(rankings: Judgement, is_shared: bool) -> Judgement:
    reason = "One request to forget cannot show how often an attack names the labels."
    kept = "The site carried out a request to forget, and keeps ULIA's ranking of it to itself."
    return Judgement(
        gaps=[CoverageGap("unlearning", "participant", reason)],
        warnings=[*rankings.warnings, *([kept] if rankings.exhibits and not is_shared else [])],
        exhibits=rankings.exhibits if is_shared else [],
    )


def _warnings(site: Site, claimed: Guarantee | NoGuarantee) -> list[str]:
    warnings = [claimed.caveat] if isinstance(claimed, Guarantee) and claimed.caveat else []
    if len(site.dataset.train) < site.reported_records:
        warnings.append(
            "The site lists fewer training records than it reported in the run. The audit says "
            "nothing of the rest."
        )
    if local := sorted(site.model.local):
        warnings.append(
            f"The site kept {listing(local, 2)} to itself. Every observer is given their final "
            "values, which a real one lacks, so the figures may overstate the leak."
        )
    is_marked = any(entry.unlearning == site.index for entry in site.recording.entries)
    if site.spec.policy and is_marked != bool(site.spec.policy.limits("unlearning")):
        warnings.append(
            "The policy does not judge unlearning, which this site asked for."
            if is_marked
            else "The policy limits unlearning, and no round is marked as this site's request to "
            "forget, so that limit was not tested."
        )
    return warnings


def _unused(site: Site) -> list[str]:
    if site.recording.manifest.source == "simulation":
        return []
    unused = sorted(site.spec.model_fields_set - _READ_TABLES)
    return [f"The audit of a recording has no use for '{name}'." for name in unused]
