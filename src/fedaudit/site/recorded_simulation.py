"""Recording a simulated federation, on which a consortium can rehearse the audit at its sites."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedaudit.audit.plan import ArmPlan, make_plan
from fedaudit.audit.spec import Spec
from fedaudit.data.dataset import Dataset
from fedaudit.data.store import digest_of
from fedaudit.defenses.central_dp import CentralDP
from fedaudit.defenses.global_dp import GlobalDP
from fedaudit.defenses.metric_privacy import MetricPrivacy
from fedaudit.federation.guarantee import NoGuarantee
from fedaudit.federation.recording.format import Claim
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.simulated import record_simulation
from fedaudit.federation.recording.writer import RecordingWriter
from fedaudit.questions.arm import Arm
from fedaudit.questions.federations import federations_of
from fedaudit.questions.guarantees import arm_guarantees
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.sources.jobs import SimulatedJob
from fedaudit.support.errors import InputError, suggest


def record_spec(
    spec: Spec,
    out: Path,
    store: Path,
    arm_name: str | None = None,
    *,
    every: int = 1,
    global_only: bool = False,
) -> Recording:
    """Record the federation that `fedaudit run` would attack first in this arm."""
    arm = _arm(spec, store, arm_name)
    if not arm.spec.federation.has_server:
        cause = f"a recording is a server's, and '{arm.spec.federation.topology}' has none"
        raise InputError.at("federation.topology", cause, 'Use "server"')
    target = federations_of(arm).targets[0]
    alarms: list[str] = []
    writer = RecordingWriter(
        out,
        every=every,
        global_only=global_only,
        claim=_claim(arm),
        sites=arm.partition.names,
        source="simulation",
        alarm=alarms.append,
    )
    assert isinstance(target, SimulatedJob)
    simulator = target.simulator(arm.recipe.network(target.seed, "cpu"))
    record_simulation(simulator, writer, arm.partition.names)
    if alarms:
        raise InputError.at(out, alarms[0].partition(". Training")[0], "Make room, and run again")
    return Recording.open(out)


def simulated_site_records(spec: Spec, recording: Recording, index: int, store: Path) -> Dataset:
    """Return a simulated client's records, with those that its coins left out as held out."""
    name = recording.manifest.sites[index]
    first = recording.folder.read_model(recording.initial.model)
    # An arm with an ε may encode a table in another way, which shows in the first model.
    for arm in {
        plan.arm.dataset.fingerprint: plan.arm for plan in _plans(spec, store)[::-1]
    }.values():
        target, names = federations_of(arm).targets[0], arm.partition.names
        network = arm.recipe.network(target.seed, "cpu")
        expected = network.layout.unpack(network.initial).items()
        if name not in names or not all(torch.equal(first.get(n, a[None]), a) for n, a in expected):
            continue
        members = target.clients[names.index(name)].rows
        others = np.setdiff1d(arm.partition.records[names.index(name)], members)
        counts = {u.count for entry in recording.entries for u in entry.updates if u.site == index}
        if counts <= {0, len(members), len(members) + len(others)}:
            fingerprint = digest_of(arm.dataset.fingerprint, members.tolist(), others.tolist())
            return replace(arm.dataset, train=members, test=others, fingerprint=fingerprint)
    cause = "it is of a simulation that another seed, model or data made"
    raise InputError.at(recording.folder.root, cause, "Give the spec that it was recorded from")


def _plans(spec: Spec, store: Path) -> Sequence[ArmPlan]:
    if spec.sweep:
        raise InputError.at("sweep", "a recording is of one federation", "Remove it")
    membership = spec.table(MembershipSettings) or MembershipSettings()
    return make_plan(spec.model_copy(update={"membership": membership}), store).arms


def _arm(spec: Spec, store: Path, name: str | None) -> Arm:
    plans = _plans(spec, store)
    arms = {plan.arm.name: plan.arm for plan in plans}
    if name is None:
        deciding = [plan for plan in plans if plan.decides]
        return (deciding or plans[1:] or plans)[0].arm
    if name not in arms:
        raise InputError.at("--arm", f"the spec has no arm '{name}'", suggest(name, arms))
    return arms[name]


def _claim(arm: Arm) -> Claim | None:
    at_server = [d for d in arm.defenses if isinstance(d, CentralDP | GlobalDP | MetricPrivacy)]
    if len(at_server) != 1:
        return None
    defense, federation, sizes = at_server[0], arm.spec.federation, arm.recipe.client_sizes
    weight = None
    if isinstance(defense, CentralDP):
        clients = federation.clients_per_round(len(sizes))
        weight = 1 / (clients * float(np.mean(defense.weights(sizes))))
    guarantees = arm_guarantees(arm)
    return Claim(
        mechanism=defense.name,
        clip_norm=None
        if isinstance(defense, CentralDP) and defense.adaptive
        else defense.clip_norm,
        largest_weight=weight,
        releases_mean=federation.aggregator in ("fedavg", "fedprox"),
        guarantee=None if isinstance(guarantees, NoGuarantee) else guarantees[0],
    )
