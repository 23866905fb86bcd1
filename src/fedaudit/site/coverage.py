"""What a recording cannot support a pass on, however the attacks came out."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
from torch import Tensor

from fedaudit.attacks.membership.probabilities import log_probabilities
from fedaudit.data.naming import listing
from fedaudit.data.twins import twin_warning
from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.questions.game import CoverageGap
from fedaudit.questions.membership.controls import ranks_members_higher
from fedaudit.questions.membership.findings import Truth
from fedaudit.questions.utility import utility_figure
from fedaudit.site.inspection import Inspection
from fedaudit.site.site import Site
from fedaudit.stats.ranking import Ranking
from fedaudit.support.arrays import Floats
from fedaudit.support.seeding import stream

_LEAST_FIT = 0.6
_FEWEST_OF_A_CLASS = 10
_COUNT_TOLERANCE = 1.05
_NAMES_SHOWN = 3

_gap = partial(CoverageGap, "membership")


def gaps_of(seen: Inspection, candidates: Records, truth: Truth) -> list[CoverageGap]:
    site = seen.site
    return [*_of_recording(site), *_of_rounds(site, seen), *_of_records(seen, candidates, truth)]


def can_replay(seen: Inspection) -> bool:
    """Whether the site's updates can be swapped for others in every round."""
    site = seen.site
    is_whole = _holds_every_round(site) and _follows_on(site) and seen.diverged_in is None
    has_updates = seen.last_sent is not None and not seen.sends_differences
    return is_whole and has_updates and seen.all_means and all(site.counts.values())


def _holds_every_round(site: Site) -> bool:
    return len(site.recording.entries) == site.recording.manifest.rounds_run


def _follows_on(site: Site) -> bool:
    """Whether each round starts from the model that the one before it released."""
    return all(
        one.after == other.before or one.number + 1 < other.number
        for one, other in pairwise(site.recording.entries)
    )


def _unsent_arrays(site: Site) -> list[str]:
    """Arrays that the site's network trains and the first model holds, but no round carries."""
    shared, slots = site.recording.shared_arrays, site.model.layout.by_name
    unsent = (own for recorded, own in site.model.names.items() if recorded not in shared)
    trained = (name for name in unsent if name in slots and name not in site.model.local)
    return [name for name in trained if slots[name].dtype.is_floating_point]


def _sent_although_local(site: Site) -> list[str]:
    recording, names, own = site.recording, site.model.names, site.updates
    if not site.model.local or not own or own[-1].model is None:
        return []
    first, sent = map(recording.folder.read_model, (recording.initial.model, own[-1].model))
    # A simulated site sends the untrained values in their place, and a difference is then zero.
    moved = (n for n in sent if n in first and sent[n].any() and not sent[n].equal(first[n]))
    return sorted(site.model.local.intersection(names[name] for name in moved))


def _of_recording(site: Site) -> Iterator[CoverageGap]:
    recording, manifest = site.recording, site.recording.manifest
    if not manifest.finished and manifest.recorded_by == "site":
        yield _gap(
            "outsider",
            "The last global model that the site received is that of round "
            f"{recording.latest.round}, and later ones may leak more. Give the recorder the number "
            "of rounds, and have the server send the final model for evaluation.",
        )
    elif not manifest.finished:
        yield _gap(
            "outsider",
            f"The recording stops after round {recording.latest.round}, and the run had not "
            "finished. Later rounds may leak more.",
        )
    elif recording.latest.round < manifest.rounds_run:
        yield _gap(
            "outsider", "The recorder failed before the end, so the final model is not recorded."
        )
    if not _holds_every_round(site):
        yield _gap(
            "participant",
            f"The recording holds {len(recording.entries):,} of {manifest.rounds_run:,} rounds, "
            "and participants and the server saw them all.",
        )
    if manifest.secure_aggregation:
        yield _gap(
            "server",
            "Behind secure aggregation the server sees no single update. It does see their sum "
            "before any step or noise of its own, and the recording holds only what it released.",
        )
    elif manifest.global_only:
        yield _gap("server", "The recording holds no updates, and the server saw them all.")
    if any(update.further_arrays for update in site.updates):
        yield _gap("server", "The site sent arrays beside its model, which no attack has read.")
    if unsent := _unsent_arrays(site):
        yield _gap(
            "outsider",
            f"The sites never send {listing(unsent, _NAMES_SHOWN)}, which the audit takes as "
            "unchanged. If they are not trained, freeze them in the model with "
            "requires_grad_(False). If each site trains its own, name them in "
            "federation.local_layers, and give the site's final model as model.weights.",
        )
    if sent := _sent_although_local(site):
        yield _gap(
            "outsider",
            f"federation.local_layers names {listing(sent, _NAMES_SHOWN)}, which the site sent, "
            "and so no attack has read them. Remove them from it.",
        )
    if not _follows_on(site):
        yield _gap(
            "outsider",
            "A round starts from another model than the one recorded before it, so the recording "
            "may not hold what was released. Put the Recorder outermost.",
        )


def _of_rounds(site: Site, seen: Inspection) -> Iterator[CoverageGap]:
    if seen.diverged_in is not None:
        yield _gap(
            "outsider",
            f"Training diverged by round {seen.diverged_in}, so only earlier models were attacked.",
        )
    if seen.tampering:
        yield _gap("outsider", seen.tampering)
    if seen.lost_updates:
        yield _gap("server", "The server got updates from this site that hold no usable model.")
    if seen.sends_differences:
        yield _gap(
            "server", "The site seems to send differences, and the attacks need whole models."
        )
    manifest = site.recording.manifest
    is_stepped = not manifest.claim.releases_mean if manifest.claim else not seen.all_means
    is_declared = site.spec.federation.aggregator not in ("fedavg", "fedprox")
    if site.sees_others and is_stepped and not is_declared:
        yield _gap(
            "participant",
            "The global model is not the mean of the updates. A participant can undo the server's "
            "step: set federation.aggregator and its keys as in the run.",
        )
    has_updates = not manifest.global_only and not manifest.secure_aggregation
    if manifest.share_of is not None and has_updates and not seen.all_means:
        yield _gap(
            "server",
            "The server compares an update with the other sites'. One site's updates give their "
            "mean only if the server's recording shows that the global model is the plain mean, "
            "with no clipping, noise or server optimiser.",
        )


def _of_records(seen: Inspection, candidates: Records, truth: Truth) -> Iterator[CoverageGap]:
    site, network = seen.site, seen.network
    dataset, reported = site.dataset, site.reported_records
    if 0 < reported * _COUNT_TOLERANCE < len(dataset.train):
        yield _gap(
            "outsider",
            f"The site lists {len(dataset.train):,} training records and reported {reported:,} in "
            "the run. Records that were not trained on hide a leak. If it reported something "
            "else, such as batches, set site.counts_records = false.",
        )
    models = [model for model in (seen.final, seen.last_sent) if model is not None]
    if not network.task.has_classes:
        if not any(_beats_chance(network, model, candidates, truth) for model in models):
            yield _gap(
                "outsider",
                "The recorded models do no better than guessing on the site's own training "
                "records. They learnt nothing, or the inputs or targets are not as in the run.",
            )
    elif not any(_knows_the_classes(network.logits(model, candidates), truth) for model in models):
        yield _gap(
            "outsider",
            "The recorded models do not tell the classes of the site's own training records "
            "apart. They learnt nothing, or the inputs or site.classes are not as in the run.",
        )
    odds = network.measure(network.task.signal, network.initial, candidates)[:, 0]
    if ranks_members_higher(odds, truth.labels, truth.mask[0], truth.units):
        yield _gap(
            "outsider",
            "The first recorded model already fits members better than held-out records, so "
            "training may have begun before the recording. References start from that model.",
        )
    if twin_warning(dataset, stream(site.spec.seed, "twins")):
        yield _gap(
            "outsider",
            "Many held-out records have a near twin among the training records, which hides a "
            "leak. Hold out whole patients, and name them in data.group.",
        )


def _beats_chance(network: Network, model: Tensor, candidates: Records, truth: Truth) -> bool:
    task, members = network.task, candidates.take(truth.mask[0])
    outcomes = network.measure(task.outcomes, model, members)
    figure = utility_figure(task, task.utility, outcomes[None], members.groups)
    return figure.beats_chance or (figure.chance is None and figure.value is not None)


def _knows_the_classes(logits: Floats, truth: Truth) -> bool:
    """By ranking, since accuracy says little where one class is most of the records."""
    members = truth.mask[0]
    labels, chances = truth.labels[members], log_probabilities(logits[members])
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
