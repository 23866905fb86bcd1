"""A site's proof: its ledger paid for every update in its recording, and nothing else left it."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedaudit.data.naming import listing, plural
from fedaudit.federation.guarantee import Guarantee
from fedaudit.federation.recording.extras import describe
from fedaudit.federation.recording.format import PassedModel, RoundEntry
from fedaudit.federation.recording.reader import Recording
from fedaudit.privacy.ledger import guarantees_of
from fedaudit.privacy.ledger_digests import digests_as_loaded, digests_as_sent, is_as_received
from fedaudit.privacy.ledger_format import PaidArray, PaidRound

Arrays = Mapping[str, Tensor]

_NAMES_SHOWN = 5
_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_TELLING_NUMBERS = 4
_NOISE_IN_STEPS = 2
"""Rounding to steps this much smaller than the noise is as good as independent of the update."""
_UNPAID = (
    "the ledger did not pay for the update of {rounds}. Send the model just as the trainer leaves "
    "it, in every round, and give the audit that trainer's ledger"
)
_OTHER_START = (
    "the training of {rounds} did not start from the model that the site received. Change no "
    "weight between loading the server's model and training it"
)
_FITTED = (
    "the ledger paid for training on records that had decided their own encoding. Train on inputs "
    "from `fedaudit inputs`"
)
_CLEAN_START = "The starting model, with any frozen layers, was made without these records."


@dataclass(frozen=True)
class Verification:
    """What a ledger and a recording prove together."""

    guarantees: tuple[Guarantee, ...]
    """One for each set of observers, the main one first. There are none if there is a fault."""
    faults: tuple[str, ...] = ()
    """Each reason why nothing is proven, as a clause and then its remedy."""
    matched: tuple[PaidRound, ...] = ()
    """The ledger's entries that paid for the recorded updates."""
    is_over: bool = False
    """Whether the recording reaches the last round that the site can train in."""
    noise_in_sum: tuple[float, float] | None = None
    """The least and the most shared noise that the site is shown to have put into a round's sum."""


def verify(
    entries: Sequence[PaidRound],
    recording: Recording,
    site: int,
    released: Collection[str] = (),
    colluders: int = 0,
) -> Verification:
    """Return what is proven of a site, or every reason why nothing is.

    The ε is that of the whole ledger, since observers may have seen its other runs too.

    Args:
        entries: The rounds of the site's ledger.
        recording: The server's recording, the site's share of it, or the site's own.
        site: The site's position in the recording.
        released: The names of the metrics that the site sends on purpose.
        colluders: The sites that pool what they know, which may be more than the trainer expected.
    """
    matcher = _Matcher(entries, recording, site, colluders)
    faults = [*matcher.faults(), *sending_faults(recording, site, released)]
    if any(entry.cost.encoding_is_fitted for entry in entries):
        faults.append(_FITTED)
    if faults:
        return Verification((), tuple(faults))
    # Shared noise counts only in the rounds that this recording shows to have been summed.
    credited = [
        _with_honest_sites(entry, matcher.honest_sites.get(place, 1))
        for place, entry in enumerate(entries)
    ]
    matched = tuple(entries[place] for place in matcher.honest_sites)
    more = tuple(assumptions_on_sending(recording, site, matched[0].cost.weight))
    claims = (replace(c, assumptions=(*c.assumptions, *more)) for c in guarantees_of(credited))
    noises = min(matcher.noises_in_sum), max(matcher.noises_in_sum)
    is_over = _is_over(recording, entries[: max(matcher.honest_sites) + 1])
    return Verification(tuple(claims), (), matched, is_over, noises if any(noises) else None)


def _is_over(recording: Recording, paid: Sequence[PaidRound]) -> bool:
    """Return whether the run has ended, or the last of these entries used up its planned rounds."""
    manifest, last = recording.manifest, paid[-1]
    is_used_up = sum(entry.run == last.run for entry in paid) == last.cost.rounds
    is_at_end = manifest.rounds_run == manifest.rounds_planned
    return manifest.finished or is_at_end or is_used_up


def sending_faults(recording: Recording, site: int, released: Collection[str]) -> list[str]:
    """Return each reason to doubt that the recorded updates are all that left a site."""
    faults = [*_blind_spots(recording), *_sent_beside(recording, site, released)]
    if not faults and not _weights(recording, site):
        return ["the recording holds no update of this site. Record a run that it trains in"]
    return faults


class _Matcher:
    """Finds the entry that paid for each recorded update. An entry pays for one update only."""

    def __init__(
        self, entries: Sequence[PaidRound], recording: Recording, site: int, colluders: int
    ) -> None:
        self._entries, self._recording, self._site = entries, recording, site
        self._colluders = colluders
        self.noises_in_sum: list[float] = []
        self.honest_sites: dict[int, int] = {}
        """For the place of each entry that was matched, the sites whose noise hid its update."""
        self._known: set[str] = set()
        """The digests of arrays that the server sent or that paid training made."""

    def faults(self) -> Iterator[str]:
        failed: dict[str, list[str]] = {}
        read = self._recording.folder.read_model
        received = read(self._recording.initial.model)
        for round_ in () if self._recording.manifest.global_only else self._recording.entries:
            received |= read(round_.before)
            for update in (update for update in round_.updates if update.site == self._site):
                sent = read(update.model) if update.model else {}
                if fault := self._match(round_, update.count, sent, received):
                    failed.setdefault(fault, []).append(str(round_.number))
            received |= read(round_.after)
        for fault, numbers in failed.items():
            word = "round" if len(numbers) == 1 else "rounds"
            yield fault.format(rounds=f"{word} {listing(numbers, _NAMES_SHOWN)}")

    def _match(
        self, round_: RoundEntry, weight: float, sent: Arrays, received: Arrays
    ) -> str | None:
        if not sent or not sent.keys() <= received.keys():
            return _UNPAID
        starts = {name: digests_as_loaded(array) for name, array in received.items()}
        forms = {name: digests_as_sent(array, received[name]) for name, array in sent.items()}
        same = {name for name, array in sent.items() if is_as_received(array, received[name])}

        def pays(array: PaidArray, name: str) -> bool:
            if array.forms:
                return not forms[name].isdisjoint(array.forms)
            return name in same and array.start in starts[name]

        paying = [
            place
            for place, entry in enumerate(self._entries)
            if place not in self.honest_sites
            if all(any(pays(array, name) for array in entry.arrays) for name in sent)
        ]
        self._known.update(*starts.values())
        for place in paying:
            if self._starts_cleanly(place, starts):
                arrays = self._entries[place].arrays
                self._known |= {array.forms[0] if array.forms else array.start for array in arrays}
                # Shared noise covers one step from the server's model, and sent as a whole.
                trained = [array.start for array in arrays if array.forms]
                changed = {name: sent[name] for name in sent.keys() - same}
                cost = self._entries[place].cost
                is_summed = (
                    self._recording.manifest.secure_aggregation
                    and len(trained) == len(changed)
                    and set(trained) <= set().union(*starts.values())
                    and weight == cost.weight
                    and _survives_rounding(round_, changed, cost.noise_in_sum / weight)
                )
                self.noises_in_sum.append(cost.noise_in_sum if is_summed else 0.0)
                self.honest_sites[place] = self._hiding(place, round_) if is_summed else 1
                return None
        return _OTHER_START if paying else _UNPAID

    def _starts_cleanly(self, place: int, starts: Mapping[str, set[str]]) -> bool:
        """Return whether the entry's training began with arrays that are already accounted for."""
        entry = self._entries[place]
        unknown = {array.start for array in entry.arrays} - self._known
        if not unknown:
            return True
        earlier = (p for p in reversed(range(place)) if self._entries[p].run == entry.run)
        if (last := next(earlier, None)) is not None and last not in self.honest_sites:
            # A site may train twice before it sends.
            made = {array.forms[0] for array in self._entries[last].arrays if array.forms}
            if unknown <= made and self._starts_cleanly(last, starts):
                return True
        # At first, a model may also hold arrays that never travel, such as a frozen backbone.
        loaded = [array.start for array in entry.arrays if array.start in self._known]
        has_all = len(loaded) >= len(starts) and all(own & {*loaded} for own in starts.values())
        return has_all and not self.honest_sites

    def _hiding(self, place: int, round_: RoundEntry) -> int:
        """Return how many sites' noise can be counted on to have hidden an update in its sum."""
        cost, recording = self._entries[place].cost, self._recording
        summed = round_.summed_sites or recording.site_count - round_.failed
        planned = cost.honest_sites - max(0, cost.sites_in_sum - summed)
        return max(1, min(planned, summed - self._colluders))


def _survives_rounding(round_: RoundEntry, sent: Arrays, noise: float) -> bool:
    """Return whether no weight was cut before the sum, and all were rounded far below the noise."""
    limit, step = round_.notes.get("mask_limit", math.inf), round_.notes.get("mask_step", 0.0)
    for array in sent.values():
        largest = float(array.abs().max())
        exact = (kind for kind in _TYPES if array.to(kind).to(array.dtype).equal(array))
        # A few numbers may fit a narrower type by chance.
        kind = next(exact, array.dtype) if array.numel() >= _TELLING_NUMBERS else array.dtype
        if largest > limit or noise < _NOISE_IN_STEPS * max(step, torch.finfo(kind).eps * largest):
            return False
    return True


def _with_honest_sites(entry: PaidRound, sites: int) -> PaidRound:
    in_sum = entry.cost.sites_in_sum - (entry.cost.honest_sites - sites)
    cost = entry.cost.model_copy(update={"honest_sites": sites, "sites_in_sum": in_sum})
    return entry.model_copy(update={"cost": cost})


def _blind_spots(recording: Recording) -> Iterator[str]:
    manifest = recording.manifest
    if manifest.global_only:
        yield (
            "the recording holds no site's updates, so the ledger cannot be held against them. "
            "Have the site record itself, and audit that recording"
        )
    missing = manifest.rounds_run - len(recording.entries)
    if manifest.recorded_by == "server" and missing:
        yield f"the recording lacks {plural(missing, 'round')}. Record every round"
    elif manifest.lost_messages:
        yield (
            f"the recorder failed to write {plural(manifest.lost_messages, 'message')}. Mend what "
            "its log names, and record the run again"
        )


def _sent_beside(recording: Recording, site: int, released: Collection[str]) -> Iterator[str]:
    extras = recording.extras(site)
    if not extras.is_known:
        yield "the recording does not say what the site sent beside the model. Record a run again"
    if unlisted := extras.unlisted(released):
        yield (
            f"the site also sent {describe(unlisted)}, which no noise covers. Stop sending that, "
            "or list it in site.released_metrics"
        )
    # A model from after training began can hold any record, so listing it does not help.
    unpaid = _unpaid_models(recording, site)
    if tasks := sorted({own.task for own in unpaid if own.round or own.task not in released}):
        yield (
            f"the site sent a model outside any round, for {listing(tasks)}. Send only the "
            "model that the trainer left, and give the server a starting model of its own"
        )
    if len(weights := _weights(recording, site)) > 1:
        yield (
            f"the weight that the site sent took {len(weights)} values, and no noise covers it. "
            "Send the planned size in every round"
        )


def _unpaid_models(recording: Recording, site: int) -> list[PassedModel]:
    """Return the models that the site sent, and that no round accounts for."""
    # Behind secure aggregation even a paid model may hold only a share of the noise.
    is_masked, passed = recording.manifest.secure_aggregation, recording.passed_models(site)
    return [own for own in passed if is_masked or not recording.repeats_a_round(own)]


def _weights(recording: Recording, site: int) -> set[float]:
    updates = (update for entry in recording.entries for update in entry.updates)
    return {update.count for update in updates if update.site == site}


def assumptions_on_sending(recording: Recording, site: int, planned: int | None) -> Iterator[str]:
    """Yield what a guarantee assumes of a run with no `sending_faults`, at this planned weight."""
    yield _CLEAN_START
    (weight,) = _weights(recording, site)
    if weight != planned:
        yield f"The weight that the site sent, {weight:,.10g}, is public."
    if released := [extra for extra in recording.extras(site).items if extra.kind != "weight"]:
        yield f"The site also sent {describe(released)} on purpose, outside this guarantee."
    if tasks := sorted({own.task for own in _unpaid_models(recording, site)}):
        yield f"The site also sent a model for {listing(tasks)} on purpose, outside this guarantee."
    if len(recording.entries) < recording.manifest.rounds_run:
        yield "The site sent nothing in the rounds that its recording lacks."
    if not recording.manifest.finished:
        yield f"Nothing unaccounted left the site after round {recording.manifest.rounds_run}."
