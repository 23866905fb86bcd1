"""Whether a recording is whole, and is of the training that the site's spec describes."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from torch import Tensor

from fedaudit.attacks.membership.probabilities import log_probabilities
from fedaudit.checks.check import Check, Failures
from fedaudit.data.naming import listing
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.questions.arm import Arm
from fedaudit.questions.utility import utility_figure
from fedaudit.sources.recorded.run import RecordedRun
from fedaudit.sources.settings import SourceKind
from fedaudit.stats.ranking import Ranking
from fedaudit.support.seeding import stream

_LEAST_FIT = 0.6
_FEWEST_OF_A_CLASS = 10
_COUNT_TOLERANCE = 1.05
_NAMES_SHOWN = 3
_MOST_MEMBERS = 8000

NOT_RECORDED: dict[SourceKind, str] = {
    "simulation": "The audit runs the training itself, and sees all of it.",
    "model": "A finished model has no rounds, and only the outsider is judged.",
}


def on_recording(test: Callable[[RecordedRun], Failures]) -> Callable[[Arm], Failures]:
    """Turn a test of a recording into a test of any arm."""
    return lambda arm: test(arm.source) if isinstance(arm.source, RecordedRun) else ()


def _unfinished(run: RecordedRun) -> Iterator[str]:
    recording = run.site.recording
    manifest, last = recording.manifest, recording.latest.round
    if not manifest.finished and manifest.recorded_by == "site":
        yield (
            f"The last global model that the site received is that of round {last}, and later "
            "ones may leak more. Get the final model from the server, and add it to the recording "
            "with `fedaudit finish`."
        )
    elif not manifest.finished:
        yield (
            f"The recording stops after round {last}, and the run had not finished. Later rounds "
            "may leak more: audit again once it has ended."
        )
    elif last < manifest.rounds_run:
        yield "The recorder failed before the end, so the final model is not recorded."


def _missing_rounds(run: RecordedRun) -> Iterator[str]:
    recording = run.site.recording
    if not run.site.holds_every_round:
        yield (
            f"The recording holds {len(recording.entries):,} of {recording.manifest.rounds_run:,} "
            "rounds, and participants and the server saw them all. Record every round."
        )


def _broken_chain(run: RecordedRun) -> Iterator[str]:
    if not run.site.recording.follows_on:
        yield (
            "A round starts from another model than the one recorded before it, so the recording "
            "may not hold what was released. Put the Recorder outermost."
        )


def _missing_server_view(run: RecordedRun) -> Iterator[str]:
    manifest = run.site.recording.manifest
    if manifest.secure_aggregation:
        yield (
            "Behind secure aggregation the server sees the sum of the updates before any step or "
            "noise of its own, and the recording holds only what it released. Only a proof from "
            "the site's ledger can settle what the server learns."
        )
    elif manifest.global_only:
        yield "The recording holds no updates, and the server saw them all. Record them too."
    elif manifest.share_of is not None and not run.inspection.all_means:
        yield (
            "The server compares an update with the other sites'. One site's updates give their "
            "mean only if the server's recording shows that the global model is the plain mean, "
            "with no clipping, noise or server optimiser."
        )
    if run.inspection.sends_differences:
        yield "The site seems to send differences, and the attacks need whole models."


def _unusable_updates(run: RecordedRun) -> Iterator[str]:
    if run.inspection.lost_updates:
        yield "The server got updates from this site that hold no usable model."


def _undeclared_step(run: RecordedRun) -> Iterator[str]:
    claim = run.site.recording.manifest.claim
    is_mean = claim.releases_mean if claim else run.inspection.all_means
    is_declared = run.recipe.federation.aggregator not in ("fedavg", "fedprox")
    if run.site.sees_others and not is_mean and not is_declared:
        yield (
            "The global model is not the mean of the updates. A participant can undo the server's "
            "step: set federation.aggregator and its keys as in the run."
        )


def _unsent_arrays(run: RecordedRun) -> Iterator[str]:
    model, shared = run.site.model, run.site.recording.shared_arrays
    slots = model.layout.by_name
    unsent = (own for recorded, own in model.names.items() if recorded not in shared)
    trained = (name for name in unsent if name in slots and name not in model.local)
    if names := [name for name in trained if slots[name].dtype.is_floating_point]:
        yield (
            f"The sites never send {listing(names, _NAMES_SHOWN)}, which the audit takes as "
            "unchanged. If they are not trained, freeze them in the model with "
            "requires_grad_(False). If each site trains its own, name them in "
            "federation.local_layers, and give the site's final model as model.weights."
        )


def _sent_although_local(run: RecordedRun) -> Iterator[str]:
    recording, model, own = run.site.recording, run.site.model, run.site.updates
    if not model.local or not own or own[-1].model is None:
        return
    first, sent = map(recording.folder.read_model, (recording.initial.model, own[-1].model))
    # A simulated site sends the untrained values in their place, and a difference is then zero.
    moved = (n for n in sent if n in first and sent[n].any() and not sent[n].equal(first[n]))
    if names := sorted(model.local.intersection(model.names[name] for name in moved)):
        yield (
            f"federation.local_layers names {listing(names, _NAMES_SHOWN)}, which the site sent, "
            "and so no attack has read them. Remove them from it."
        )


def _tampering(run: RecordedRun) -> Iterator[str]:
    if run.inspection.tampering:
        yield run.inspection.tampering


def _fit(outcome: str, run: RecordedRun) -> Iterator[str]:
    if run.fit.outcome == outcome:
        yield run.fit.detail


def _too_many_members(run: RecordedRun) -> Iterator[str]:
    listed, reported = len(run.site.dataset.train), run.site.reported_records
    if 0 < reported * _COUNT_TOLERANCE < listed:
        yield (
            f"The site lists {listed:,} training records and reported {reported:,} in the run. "
            "Records that were not trained on hide a leak. If it reported something else, such as "
            "batches, set site.counts_records = false."
        )


def _too_few_members(run: RecordedRun) -> Iterator[str]:
    if len(run.site.dataset.train) * _COUNT_TOLERANCE < run.site.reported_records:
        yield (
            "The site lists fewer training records than it reported in the run, and the audit "
            "says nothing of the rest. List them all, or set site.counts_records = false if it "
            "reported something else."
        )


def _unknown_members(run: RecordedRun) -> Iterator[str]:
    seen, dataset = run.inspection, run.site.dataset
    rows = stream(run.seed, "members").permutation(dataset.train)[:_MOST_MEMBERS]
    members, network = Records.of(dataset, rows), seen.network
    models = [model for model in (seen.final, seen.last_sent) if model is not None]
    if network.task.has_classes:
        if not any(_knows_the_classes(network, model, members) for model in models):
            yield (
                "The recorded models do not tell the classes of the site's own training records "
                "apart. They learnt nothing, or the inputs or site.classes are not as in the run."
            )
    elif not any(_beats_chance(network, model, members) for model in models):
        yield (
            "The recorded models do no better than guessing on the site's own training records. "
            "They learnt nothing, or the inputs or targets are not as in the run."
        )


def _beats_chance(network: Network, model: Tensor, members: Records) -> bool:
    task = network.task
    outcomes = network.measure(task.outcomes, model, members)
    figure = utility_figure(task, task.utility, outcomes[None], members.groups)
    return figure.beats_chance or (figure.chance is None and figure.value is not None)


def _knows_the_classes(network: Network, model: Tensor, members: Records) -> bool:
    """Judge by ranking, since accuracy says little where one class is most of the records."""
    labels, chances = members.labels, log_probabilities(network.logits(model, members))
    if np.isnan(chances).any():
        return False
    classes, sizes = np.unique(labels, return_counts=True)
    if len(classes) == 1:
        return bool((chances.argmax(axis=1) == labels).mean() > _LEAST_FIT)
    aucs = [
        Ranking(chances[:, label], labels == label).auc()
        for label in classes[sizes >= min(_FEWEST_OF_A_CLASS, sizes.max())]
    ]
    is_any_lost = any((auc.high or 1) < _LEAST_FIT for auc in aucs)
    return not is_any_lost and any((auc.low or 0) > _LEAST_FIT for auc in aucs)


_check = partial(Check, kind="not-what-ran", waiver="ledger", not_for=NOT_RECORDED)

CHECKS = (
    _check(
        "run-finished",
        condition="The recording reaches the run's final model.",
        before=on_recording(_unfinished),
    ),
    _check(
        "every-round-recorded",
        condition="The recording holds every round.",
        before=on_recording(_missing_rounds),
        observer="participant",
    ),
    _check(
        "rounds-follow-on",
        condition="Each round starts from the model that the one before it released.",
        before=on_recording(_broken_chain),
    ),
    _check(
        "server-view-recorded",
        kind="weak-attacks",
        waiver="proof",
        condition="The recording holds what the server saw, in a form that the attacks can read.",
        before=on_recording(_missing_server_view),
        observer="server",
    ),
    _check(
        "updates-usable",
        waiver="never",
        condition="Every update of the site holds a model.",
        before=on_recording(_unusable_updates),
        observer="server",
    ),
    _check(
        "server-step-declared",
        kind="weak-attacks",
        waiver="proof",
        condition="The global model is the mean of the updates, or the spec names the step.",
        before=on_recording(_undeclared_step),
        observer="participant",
    ),
    _check(
        "trained-arrays-sent",
        condition="Every array that the model trains is sent, or is declared local.",
        before=on_recording(_unsent_arrays),
    ),
    _check(
        "local-arrays-kept",
        waiver="never",
        condition="No array that is declared local was sent.",
        before=on_recording(_sent_although_local),
    ),
    _check(
        "models-untampered",
        kind="unseen-leak",
        condition="No model that the site received was made to draw out its records.",
        before=on_recording(_tampering),
        always_shown=True,
    ),
    _check(
        "spec-fits",
        condition="Training as the spec says gives updates like the recorded ones.",
        before=on_recording(partial(_fit, "misfit")),
    ),
    _check(
        "fit-tested",
        kind="weak-attacks",
        waiver="proof",
        condition="The spec could be tested against the recorded updates.",
        before=on_recording(partial(_fit, "untested")),
    ),
    _check(
        "only-members-listed",
        condition="The site lists no more training records than it reported in the run.",
        before=on_recording(_too_many_members),
    ),
    _check(
        "all-members-listed",
        condition="The site lists as many training records as it reported in the run.",
        before=on_recording(_too_few_members),
    ),
    _check(
        "members-learnt",
        condition="The recorded models have learnt the site's own training records.",
        before=on_recording(_unknown_members),
        not_for=NOT_RECORDED | {"model": "`expected-utility` tests how the model is fed."},
    ),
)
