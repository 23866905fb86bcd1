"""Joining the sites' results into the result of the whole run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from pathlib import Path

from pydantic import JsonValue

from fedaudit.audit.stored import upgraded
from fedaudit.audit.verdict import worst
from fedaudit.data.naming import listing, plural
from fedaudit.federation.recording.reader import Recording
from fedaudit.questions.results import ArmResult, AuditResult, CheckResult, Provenance, Verdict
from fedaudit.site.result import SiteResult
from fedaudit.site.shared_noise import with_noise_compared
from fedaudit.site.shared_people import one_site_only
from fedaudit.support.errors import Fault, raise_faults
from fedaudit.support.estimate import Estimate

_REASONS_A_SITE = 2
_NO_RESULT = "The site sent no result."
_OF_ONE_SITE = ("observers", "arm", "max_asr_over_prior")
"""The last is in force only at a site that asked to forget."""


def merge(results: Mapping[Path, SiteResult], recording: Recording | None = None) -> AuditResult:
    """Join the results. The worst site decides, and a missing one keeps the run from a pass."""
    raise_faults(_disagreements(results, recording))
    first = next(iter(results.values()))
    by_site = {result.site: result for result in with_noise_compared(list(results.values()))}
    listed = [name for result in results.values() for name in result.sites]
    names = dict.fromkeys([*(recording.manifest.sites if recording else listed), *by_site])
    unsettled: Verdict | None = "inconclusive" if first.policy else None
    arms = [
        _arm(by_site[name], unsettled) if name in by_site else _absent(name, first, unsettled)
        for name in names
    ]
    missing = [f"There is no result from the site '{n}'." for n in names if n not in by_site]
    if (unnamed := first.site_count - len(names)) > 0:
        missing.append(
            f"There is no result from {plural(unnamed, 'more site')}, which the shares do not name."
        )
    missing += [*_unequal_models(by_site), *_outdated(by_site)]
    absent = [_absent(f"unnamed site {n + 1}", first, unsettled) for n in range(unnamed)]
    verdict = worst([*(arm.verdict for arm in arms), unsettled if missing else None])
    reasons = [
        f"[{name}] {reason}"
        for name, arm in zip(names, arms, strict=True)
        if name in by_site and arm.verdict == verdict
        for reason in arm.reasons[:_REASONS_A_SITE]
    ]
    merged = AuditResult(
        source="recording",
        verdict=verdict,
        reasons=[*missing, *reasons] if verdict == "inconclusive" else reasons,
        policy=_joint_policy(list(results.values())),
        group_name=_group_name(list(results.values())),
        warnings=[
            *([] if verdict == "inconclusive" else missing),
            *_ungrouped(by_site),
            *_differences(by_site),
        ],
        arms=[*arms, *absent],
        provenance=_provenance(list(results.values())),
    )
    return _with_scope(upgraded(merged), list(by_site.values()))


def alone(result: SiteResult) -> AuditResult:
    """Return one site's result as a report of its own."""
    only = result.model_copy(update={"sites": [result.site], "site_count": 1})
    report = merge({Path(): only}).model_copy(update={"reasons": result.audit.reasons})
    return _with_scope(report, [result])


def _with_scope(report: AuditResult, results: Sequence[SiteResult]) -> AuditResult:
    """Say of a pass if it leaves out the people whom sites share."""
    if report.verdict != "pass" or (note := one_site_only(results)) is None:
        return report
    arms = [arm.model_copy(update={"checks": [*arm.checks, note]}) for arm in report.arms]
    return report.model_copy(update={"arms": arms, "reasons": [note.message, *report.reasons]})


def _group_name(results: Sequence[SiteResult]) -> str | None:
    names = {result.group_name for result in results}
    return None if None in names else "group" if len(names) > 1 else names.pop()


def _disagreements(
    results: Mapping[Path, SiteResult], recording: Recording | None
) -> Iterator[Fault]:
    (first_path, first), *_ = results.items()
    if recording and (first.run, first.models) != (recording.manifest.run, recording.run_digest):
        cause = f"it is not of the run in {recording.folder.root}, as that stands now"
        yield Fault(str(first_path), cause, "Give the recording that the shares came from")
    if (count := len({result.site for result in results.values()})) > first.site_count:
        cause = f"it is of a run of {first.site_count} sites, and there are results from {count}"
        yield Fault(str(first_path), cause, "Give each SiteRecorder the true number as sites=")
    seen: dict[str, Path] = {}
    for path, result in results.items():
        place = str(path)
        if result.run != first.run:
            yield Fault(
                place, f"it is from another run than {first_path}", "Merge one run's results"
            )
        elif (result.models, result.site_count) != (first.models, first.site_count):
            cause = f"it is of other global models than {first_path}, though of the same run"
            yield Fault(place, cause, "Export every share once the run has ended, and audit again")
        elif _limits(result) != _limits(first):
            cause = f"it was judged by another policy than {first_path}"
            yield Fault(
                place, cause, "Agree on one [policy] and the same questions, and audit again"
            )
        elif (earlier := seen.setdefault(result.site, path)) != path:
            yield Fault(place, f"it is from '{result.site}', as {earlier} is", "Give one a site")


def _unequal_models(results: Mapping[str, SiteResult]) -> list[str]:
    """Name sites that got another model, which is how a server undoes secure aggregation."""
    for number in sorted({number for result in results.values() for number in result.received}):
        sites: dict[str, list[str]] = {}
        for site, result in results.items():
            if number in result.received:
                sites.setdefault(result.received[number], []).append(site)
        if len(sites) > 1:
            odd = listing(min(sites.values(), key=len))
            return [
                f"In round {number}, {odd} received another model than the other sites did. A "
                "server can single out a site in that way, even behind secure aggregation."
            ]
    return []


def _outdated(results: Mapping[str, SiteResult]) -> Iterator[str]:
    """Name the sites whose own recordings end before the run did."""
    last = max(result.rounds for result in results.values())
    if early := [site for site, result in results.items() if result.rounds < last]:
        yield (
            f"The run had {last} rounds, and the audit at {listing(early)} ends before that. Audit "
            "again there. A site that sat out the last rounds first runs `fedaudit finish`."
        )


def _ungrouped(results: Mapping[str, SiteResult]) -> Iterator[str]:
    """Name the sites that were judged on records, where others were judged on whole groups."""
    sites = [site for site, result in results.items() if result.group_name is None]
    if 0 < len(sites) < len(results):
        yield (
            f"There is no data.group at {listing(sites)}, so the verdict is for single records. "
            "It does not cover a person who has several there."
        )


def _differences(results: Mapping[str, SiteResult]) -> Iterator[str]:
    """Name the settings in which sites differ, since one may have described its run wrongly."""
    stated = {site: result.settings for site, result in results.items() if result.settings}
    for key in dict.fromkeys(key for settings in stated.values() for key in settings):
        sites: dict[str, list[str]] = {}
        for site, settings in stated.items():
            value = json.dumps(settings[key], ensure_ascii=False) if key in settings else "unset"
            sites.setdefault(value, []).append(site)
        if len(sites) > 1:
            values = "; ".join(f"{value} at {listing(own)}" for value, own in sites.items())
            yield f"The sites differ in {key}: {values}."


def _limits(result: SiteResult) -> object:
    if (policy := result.policy) is None:
        return None
    observers = policy.get("observers")
    shared = {k: v for k, v in policy.items() if v is not None and k not in _OF_ONE_SITE}
    return shared, sorted(map(str, observers)) if isinstance(observers, list) else observers


def _joint_policy(results: Sequence[SiteResult]) -> dict[str, JsonValue] | None:
    policies = [result.policy for result in results if result.policy]
    if not policies:
        return None
    return policies[0] | {k: v for own in policies for k, v in own.items() if v is not None}


def _arm(result: SiteResult, unsettled: Verdict | None) -> ArmResult:
    own = {"settings": {"site": result.site}, "verdict": result.audit.verdict or unsettled}
    return result.audit.model_copy(update=own)


def _absent(name: str, other: SiteResult, verdict: Verdict | None) -> ArmResult:
    return ArmResult(
        defense=other.audit.defense,
        settings={"site": name},
        verdict=verdict,
        reasons=[_NO_RESULT],
        decides=True,
        accuracy=Estimate(None, None, None),
        no_guarantee=_NO_RESULT,
        checks=[
            CheckResult(id="site-result", kind="not-what-ran", outcome="failed", message=_NO_RESULT)
        ],
        gaps=[_NO_RESULT],
    )


def _provenance(results: Sequence[SiteResult]) -> Provenance:
    first, rounds = results[0], max(result.rounds for result in results)
    spec: dict[str, JsonValue] = {
        "recording": {"run": first.run, "models": first.models, "rounds": rounds}
    }
    for key, value in first.settings.items():
        if all(result.settings.get(key) == value for result in results):
            name, _, own_key = key.partition(".")
            if isinstance(table := spec.setdefault(name, {} if own_key else value), dict):
                table[own_key] = value
    kinds = dict.fromkeys(result.data_kind for result in results if result.data_kind)
    return Provenance(
        spec=spec,
        versions=_versions(results),
        data_kind=" and ".join(kinds) or None,
        date=date.today().isoformat(),
    )


def _versions(results: Sequence[SiteResult]) -> dict[str, str]:
    names = dict.fromkeys(name for result in results for name in result.versions)
    return {
        name: ", ".join(sorted({r.versions[name] for r in results if name in r.versions}))
        for name in names
    }
