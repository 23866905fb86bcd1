"""A site's share of a recording: the released global models, and that site's own updates."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from fedaudit.federation.layout import Layout
from fedaudit.federation.recording.folder import Folder
from fedaudit.federation.recording.format import Extra, File, RoundEntry, UpdateEntry
from fedaudit.federation.recording.inference import is_mean
from fedaudit.federation.recording.reader import Recording
from fedaudit.support.errors import InputError
from fedaudit.support.files import filling_folder

_ACCOUNTED_NOTES = ("sigma", "clip_norm", "weight")


def export_share(recording: Recording, site: str, out: Path, *, hide_names: bool = False) -> None:
    """Write a recording that holds no model which the site did not itself receive or send.

    Notes that are computed from the others' updates without noise, such as the distance between
    clients, stay behind, and so does the list of what the others sent. With `hide_names`, so do
    their names.
    """
    if recording.manifest.share_of is not None:
        cause = "it is already one site's share"
        raise InputError.at(recording.folder.root, cause, "Export from the server's recording")
    own = recording.site_index(site, "--site")
    index = 0 if hide_names else own
    claim = recording.manifest.claim
    # An adaptive clip norm follows a noisy count, and the claim cannot be checked without it.
    public = _ACCOUNTED_NOTES if claim and (claim.guarantee or not claim.clip_norm) else ()
    folder = Folder(out)
    copied: set[File] = set()

    def copy(*models: File | None) -> None:
        for model in models:
            if model is not None and model not in copied:
                copied.add(folder.write("models", recording.folder.read("models", model)))

    def as_shared(update: UpdateEntry) -> UpdateEntry:
        # The server's recording has more to infer the form from than a share.
        form = recording.form_of(update) if update.model else None
        return update.model_copy(update={"site": index, "form": form})

    with filling_folder(out):
        folder.require_unused()
        folder.create()
        copy(recording.initial.model, recording.latest.model)
        rounds = []
        for entry, was_mean in zip(recording.entries, _means(recording), strict=True):
            updates = [as_shared(update) for update in entry.updates if update.site == own]
            copy(entry.before, entry.after, *(update.model for update in updates))
            shared = RoundEntry(
                number=entry.number,
                before=entry.before,
                after=entry.after,
                after_seen=entry.after_seen,
                updates=tuple(updates),
                total_count=entry.total_count,
                notes={name: entry.notes[name] for name in public if name in entry.notes},
                unlearning=index if entry.unlearning == own else None,
                is_mean=was_mean,
                summed_sites=entry.summed_sites,
            )
            rounds.append(folder.write_round(shared))
        passed = recording.passed_models(own)
        copy(*(each.model for each in passed))
        changes: dict[str, object] = {
            "share_of": index,
            "rounds": tuple(rounds),
            "extras": _shared_extras(recording, own),
            "passed_models": passed,
        }
        if hide_names:
            changes |= {"sites": (site,), "unnamed_sites": recording.site_count - 1}
        folder.write_manifest(recording.manifest.model_copy(update=changes))


def _shared_extras(recording: Recording, site: int) -> tuple[Extra, ...] | None:
    """Return what the site and the server sent, and what came from nodes that are no site's."""
    if recording.manifest.extras is None:
        return None
    name = recording.manifest.sites[site]
    sent = (
        extra if extra.sender == name else extra.model_copy(update={"sender": "another node"})
        for extra in recording.extras(site).items
    )
    return (*sent, *recording.extras(None).items)


def _means(recording: Recording) -> list[bool]:
    """Return whether each round released the updates' mean, which only the server can check."""
    initial = recording.folder.read_model(recording.initial.model)
    first = {name: array for name, array in initial.items() if name in recording.shared_arrays}
    if not first:
        return [False] * len(recording.entries)
    layout = Layout.of_arrays(first)

    def pack(arrays: Mapping[str, Tensor]) -> Tensor:
        fitting = {n: a for n, a in arrays.items() if n in first and a.shape == first[n].shape}
        return layout.pack(first | fitting)

    return [is_mean(played, layout.parameters) for played in recording.rounds(pack)]
