"""Finishing a site's own recording with a final model that the site was never sent."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from fedaudit.federation.recording.comparing import find_model
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.site_writer import SiteWriter
from fedaudit.models.weights_file import read_weights, renamed
from fedaudit.support.errors import InputError

_FROM_THE_SERVER = "Give the global model that the server saved after the last round"


def add_final_model(recording: Recording, path: Path, rounds: int | None = None) -> int:
    """Add the model in a weights file as the result of the last round, and return that round.

    Args:
        rounds: The number of rounds that were run. By default, those that were planned.
    """
    manifest, root = recording.manifest, recording.folder.root
    # A run may have gone on beyond its plan, in rounds that this site sat out.
    is_finished = manifest.finished and (rounds or 0) <= manifest.rounds_run
    if manifest.recorded_by != "site" or is_finished:
        cause = "it is finished already" if is_finished else "it is a server's"
        raise InputError.at(root, cause, "Name a site's own recording that lacks the final model")
    number, least = rounds or manifest.rounds_planned, recording.latest.round + 1
    if number is None or number < max(least, manifest.rounds_run):
        cause = f"the site knows of {manifest.rounds_run} rounds, and not which was the last"
        raise InputError.at("--rounds", cause, "Give the number of rounds that were run")
    final = _as_recorded(read_weights(path), recording.latest_model())
    if final is None:
        raise InputError.at(path, "its arrays are not those of the recording", _FROM_THE_SERVER)
    # Any earlier model would leak less than the final one, and so could give a false pass.
    known = [recording.latest.model, *(entry.before for entry in recording.entries)]
    if find_model(recording.folder, final, known):
        raise InputError.at(path, "it is a model from before the last round", _FROM_THE_SERVER)
    SiteWriter.of(recording, number).add_global_model(number, final)
    return number


def _as_recorded(
    saved: Mapping[str, Tensor], recorded: Mapping[str, Tensor]
) -> dict[str, Tensor] | None:
    """Return saved arrays under the recording's names, or None if they do not fit it."""
    arrays = renamed(saved, recorded)
    if arrays.keys() != recorded.keys() and all(name.isdigit() for name in recorded):
        # A safetensors file sorts its names, and so cannot say where each stood in a list.
        if Path(getattr(saved, "path", "")).suffix == ".safetensors":
            return None
        arrays = {str(position): array for position, array in enumerate(saved.values())}
    shapes = ({name: array.shape for name, array in own.items()} for own in (arrays, recorded))
    is_finite = all(torch.isfinite(array).all() for array in arrays.values())
    return arrays if next(shapes) == next(shapes) and is_finite else None
