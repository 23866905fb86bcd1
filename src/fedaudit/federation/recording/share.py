"""A site's share of a recording: the released global models, and that site's own updates."""

from pathlib import Path

import torch
from torch import Tensor

from fedaudit.errors import InputError
from fedaudit.federation.recording.folder import Folder
from fedaudit.federation.recording.format import File, RoundEntry
from fedaudit.federation.recording.reader import Recording

_TOLERANCE = 0.01
_ROUNDING = 1e-6


def export_share(recording: Recording, site: str, out: Path, *, hide_names: bool = False) -> None:
    """Write a recording that holds no model which the site did not itself receive or send.

    The rounds' notes stay behind, as figures such as the distance between clients are computed
    from the others' updates. With `hide_names`, so do the other sites' names.
    """
    if recording.manifest.share_of is not None:
        cause = "it is already one site's share"
        raise InputError.at(recording.folder.root, cause, "Export from the server's recording")
    own = recording.site_index(site, "--site")
    index = 0 if hide_names else own
    folder = Folder(out)
    copied: set[File] = set()

    def copy(*models: File | None) -> None:
        for model in models:
            if model is not None and model not in copied:
                copied.add(folder.write("models", recording.folder.read("models", model)))

    try:
        folder.require_unused()
        folder.create()
        copy(recording.initial.model, recording.latest.model)
        rounds = []
        for entry in recording.entries:
            updates = [u.model_copy(update={"site": index}) for u in entry.updates if u.site == own]
            copy(entry.before, entry.after, *(update.model for update in updates))
            shared = RoundEntry(
                number=entry.number,
                before=entry.before,
                after=entry.after,
                updates=tuple(updates),
                total_count=entry.total_count,
                unlearning=index if entry.unlearning == own else None,
                is_mean=_is_mean(recording.folder, entry),
            )
            rounds.append(folder.write_round(shared))
        changes: dict[str, object] = {"share_of": index, "rounds": tuple(rounds)}
        if hide_names:
            changes |= {"sites": (site,), "unnamed_sites": recording.site_count - 1}
        folder.write_manifest(recording.manifest.model_copy(update=changes))
    except OSError as error:
        cause = f"cannot write there: {error.strerror}"
        raise InputError.at(out, cause, "Remove it, and make room or name another") from None


def _is_mean(folder: Folder, entry: RoundEntry) -> bool:
    """Whether the released model is the mean of the updates, which only the server can check."""
    if not entry.total_count or any(update.model is None for update in entry.updates):
        return False
    before, after = folder.read_model(entry.before), folder.read_model(entry.after)
    if {n: a.shape for n, a in before.items()} != {n: a.shape for n, a in after.items()}:
        return False
    # Counters are rounded after averaging, and would dwarf the weights.
    names = [n for n in before if before[n].is_floating_point() and before[n].ndim]
    step = {name: torch.zeros(before[name].shape) for name in names}
    for update in entry.updates:
        sent = folder.read_model(update.model) if update.model else {}
        for name in step.keys() & sent.keys():
            step[name].add_(sent[name] - before[name], alpha=update.count / entry.total_count)
    error = _norm([after[name] - before[name] - step[name] for name in names])
    rounding = _ROUNDING * _norm([before[name] for name in names])
    return error <= _TOLERANCE * _norm(list(step.values())) + rounding


def _norm(arrays: list[Tensor]) -> float:
    return float(torch.tensor([float(array.float().norm()) for array in arrays]).norm())
