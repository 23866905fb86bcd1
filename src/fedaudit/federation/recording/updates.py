"""A site's update, and the storing of those of its arrays that belong to the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

from fedaudit.data.naming import listing
from fedaudit.federation.recording.extras import UNSEEN, Size
from fedaudit.federation.recording.folder import Arrays, Folder, as_tensors
from fedaudit.federation.recording.format import Form, UpdateEntry, tidy_name
from fedaudit.support.errors import InputError, suggest

Shapes = Mapping[str, tuple[int, ...]]
TRAIN = "train"
"""The task under which all that comes with an update is counted."""
_LARGEST_WEIGHT = 2**40
_NAMES_SHOWN = 3


@dataclass(frozen=True, eq=False)
class Update:
    """What a site sent after local training, and its weight in the mean."""

    site: str
    arrays: Arrays | None
    """The model or a part of it, in any type. None for a reply that held no usable model."""
    count: float
    """Its number of records, or any other weight, such as 0.2."""
    form: Form | None = field(default=None, kw_only=True)
    """Whether the arrays are a model or a difference. By default the reader infers it."""
    extras: Mapping[str, object] = field(default_factory=dict, kw_only=True)
    """All else that the site sent with it, such as metrics. Only names and sizes are kept."""
    filters: Sequence[str] = field(default=(), kw_only=True)
    """The names of the filters that it passed through at the site."""

    def __post_init__(self) -> None:
        if self.form not in (None, *get_args(Form)):
            remedy = suggest(str(self.form), get_args(Form))
            raise InputError.at("form", f"it is {self.form!r}", remedy)

    def sent_beside(self, shapes: Shapes) -> dict[str, Size]:
        """Measure its extras, and those of its arrays that a model of these shapes lacks."""
        sizes, arrays = {name: Size.of(value) for name, value in self.extras.items()}, self.arrays
        for name in arrays or ():
            if arrays and name not in shapes:
                try:
                    size = Size.of(arrays[name])
                except (TypeError, ValueError, EOFError):
                    size = UNSEEN
                sizes[f"arrays.{name}" if name in sizes or str(name).isdigit() else name] = size
        return sizes


def write_update(
    folder: Folder, site: int, update: Update, shapes: Shapes | None
) -> tuple[UpdateEntry, list[str]]:
    """Store the arrays that belong to the model. One malformed reply must not cost the round.

    Args:
        site: The sender's position among the recording's sites.
        shapes: Those of the global model's arrays. With None, only the weight is kept.

    Returns:
        The update's entry, and a sentence for each thing that could not be kept.
    """
    model, losses = None, []
    further = sum(Size.of(value).kind == "array" for value in update.extras.values())
    if update.arrays is not None and shapes is not None:
        try:
            arrays = model_arrays(update.arrays, shapes)
        except (TypeError, ValueError, EOFError) as error:
            losses.append(f"The update of '{tidy_name(update.site)}' is not recorded: {error}.")
        else:
            model, further = folder.write_model(arrays), further + len(update.arrays) - len(arrays)
    if further:
        losses.append(
            f"'{tidy_name(update.site)}' sends arrays beside the model's. They are not recorded, "
            "so no audit can say what they show to the server."
        )
    weight = float(update.count)
    if not 0 <= weight < _LARGEST_WEIGHT:
        losses.append(f"The weight {weight} of '{tidy_name(update.site)}' is recorded as 0.")
        weight = 0.0
    count = int(weight) if weight.is_integer() else weight
    entry = UpdateEntry(
        site=site,
        count=count,
        model=model,
        form=update.form,
        further_arrays=further,
        filters=tuple(update.filters),
    )
    return entry, losses


def model_arrays(arrays: Arrays, shapes: Shapes) -> Arrays:
    """Return the arrays that the model has. A `ValueError` says why they do not fit it."""
    if not arrays:
        raise ValueError("it holds no arrays")
    tensors = as_tensors({name: arrays[name] for name in arrays if name in shapes})
    if not tensors:
        names = listing([tidy_name(name) for name in arrays], _NAMES_SHOWN)
        raise ValueError(f"the global model has none of its arrays, {names}")
    if wrong := [name for name, tensor in tensors.items() if tensor.shape != shapes[name]]:
        raise ValueError(f"the global model has other shapes for {listing(wrong, _NAMES_SHOWN)}")
    return tensors
