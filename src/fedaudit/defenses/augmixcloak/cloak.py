"""The defence as it is deployed, and as it is audited."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar, overload

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.data.hash_index import HashIndex, distinct
from fedaudit.data.phash import NO_HASHES, Hashes, Pixels, batches, from_8bit, phash
from fedaudit.defenses.augmixcloak import inputs, storage
from fedaudit.defenses.augmixcloak.augment import Batch
from fedaudit.defenses.augmixcloak.prototypes import class_prototypes, fuse
from fedaudit.defenses.augmixcloak.settings import CloakSettings
from fedaudit.support.arrays import Array, Bools
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults

Answer = TypeVar("Answer")
AnyPath = str | PathLike[str]


@dataclass(frozen=True, eq=False)
class Cloak:
    """AugMixCloak in front of a trained model.

    It does not stop an attacker who knows that it is there: under the `exact` and `radius` gates,
    two queries tell a member from a non-member better than any attack on the bare model. Nor does
    it stop anyone who holds the weights or a hash list, and it has no formal guarantee.

    Images are a batch, as an array or a tensor: (N, H, W), (N, C, H, W) or (N, H, W, C), of uint8,
    uint16, or fractions from 0 to 1. What an image becomes depends on that image alone.
    """

    settings: CloakSettings
    prototypes: Pixels = field(repr=False)
    hashes: Hashes = field(repr=False)
    """The hashes of its own training images. They tell whoever has them who is a member."""
    neighbor_hashes: Hashes = field(repr=False)
    prepare: Callable[[Array], Batch] = field(default=Batch, repr=False)
    """An audit puts the same queries to many cloaks, and gives one that remembers them."""

    @classmethod
    def build(
        cls, images: Any, labels: Any, num_classes: int | None = None, **settings: Any
    ) -> Self:
        """Build a participant's cloak from its own training images.

        Args:
            images: The training images, in any of the layouts above.
            labels: The class of each image.
            num_classes: Needed if the participant lacks some class. The labels are then indices.
            **settings: The keys that a spec takes for this defence, such as `gate`.

        Returns:
            A cloak that knows no neighbour's hash list yet.
        """
        faults: list[Fault] = []
        with collect_into(faults):
            checked = inputs.as_settings(settings)
        with collect_into(faults):
            batch = inputs.channels_first(inputs.as_array(images, "images"))
            inputs.require_pixels(batch)
            classes, num_classes = inputs.class_indices(labels, len(batch), num_classes)
            prototypes = class_prototypes(batch, np.arange(len(batch)), classes, num_classes)
        raise_faults(faults)
        hashes = NO_HASHES if checked.gate == "always" else distinct(phash(batch))
        return cls(checked, prototypes, hashes, NO_HASHES)

    def with_neighbors(self, *lists: AnyPath | Hashes) -> Self:
        """Return a cloak that also knows these hash lists.

        Each is a neighbour's `hashes`, or the path of a file from its `save_hashes`.
        """
        self._require_list("with_neighbors")
        received = [
            storage.read(Path(item), "hash list")[0]["hashes"]
            if isinstance(item, str | PathLike)
            else inputs.as_hashes(item)
            for item in lists
        ]
        known = distinct(np.concatenate([self.neighbor_hashes, *received]))
        return replace(self, neighbor_hashes=known)

    def fires(self, images: Any) -> Bools:
        """Return whether the gate would change each of these images."""
        return self._gate(phash(self._batch(inputs.as_array(images, "images"))))

    @overload
    def __call__(self, images: Tensor) -> Tensor: ...
    @overload
    def __call__(self, images: Array) -> Array: ...
    def __call__(self, images: Any) -> Tensor | Array:
        """Return the images to give the model, in the layout and type that they came in."""
        served = np.array(inputs.as_array(images, "images"))
        batch = self._batch(served)
        prepared = self.prepare(batch)
        fired = np.flatnonzero(self._gate(prepared.hashes))
        augmented, hashes = prepared.augmented(batch, fired, self.settings), prepared.hashes[fired]
        for part in batches(augmented):
            prototypes = self.prototypes[hashes[part] % len(self.prototypes)]
            fused = fuse(augmented[part], prototypes, self.settings.alpha)
            batch[fired[part]] = from_8bit(fused, batch.dtype)
        return torch.from_numpy(served).to(images) if isinstance(images, Tensor) else served

    @overload
    def wrap(self, model: nn.Module) -> nn.Module: ...
    @overload
    def wrap(self, model: Callable[..., Answer]) -> Callable[..., Answer]: ...
    def wrap(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """Return the model, or any function of a batch of images, behind this cloak.

        A module is put in eval mode.
        """
        if isinstance(model, nn.Module):
            return _CloakedModule(self, model).eval()
        return lambda images, *args, **kwargs: model(self(images), *args, **kwargs)

    def save_hashes(self, path: AnyPath) -> None:
        """Write its own hash list for a neighbour, without the lists that it received."""
        self._require_list("save_hashes")
        storage.write(Path(path), "hash list", {"hashes": self.hashes})

    def save(self, path: AnyPath) -> None:
        """Write the whole cloak to a file that only its owner can read."""
        arrays = {name: getattr(self, name) for name in ("prototypes", "hashes", "neighbor_hashes")}
        settings = self.settings.model_dump(include=set(CloakSettings.model_fields))
        storage.write(Path(path), "cloak", arrays, settings)

    @classmethod
    def load(cls, path: AnyPath) -> Self:
        """Read a file that `save` wrote, or raise `InputError`."""
        arrays, values = storage.read(Path(path), "cloak")
        remedy = "Build and save it again"
        try:
            settings = inputs.as_settings(values)
        except InputError as error:
            cause = f"its settings are damaged ({error.faults[0].place})"
            raise InputError.at(path, cause, remedy) from None
        if not arrays["prototypes"].size or arrays["prototypes"].shape[1] not in inputs.CHANNELS:
            raise InputError.at(path, "its prototypes are not images", remedy)
        return cls(settings, arrays["prototypes"], arrays["hashes"], arrays["neighbor_hashes"])

    @cached_property
    def _index(self) -> HashIndex | None:
        if (reach := self.settings.reach) is None:
            return None
        return HashIndex(np.concatenate([self.hashes, self.neighbor_hashes]), reach)

    def _gate(self, hashes: Hashes) -> Bools:
        return np.ones(len(hashes), bool) if self._index is None else self._index.near(hashes)

    def _batch(self, images: Array) -> Array:
        batch = inputs.channels_first(images)
        inputs.require_pixels(batch)
        if batch.shape[1:] != self.prototypes.shape[1:]:
            channels, height, width = self.prototypes.shape[1:]
            kind = "grey" if channels == 1 else "colour"
            raise InputError.at(
                "images",
                f"they have shape {images.shape}, and the cloak was built from {kind} images "
                f"of {height} × {width} pixels",
                "Give a batch of images that were prepared as the training images were",
            )
        return batch

    def _require_list(self, place: str) -> None:
        if self.settings.gate == "always":
            cause = "the gate 'always' keeps no hash list"
            raise InputError.at(place, cause, "Leave the exchange out: it needs none")


class _CloakedModule(nn.Module):
    def __init__(self, cloak: Cloak, model: nn.Module) -> None:
        super().__init__()
        self.cloak = cloak
        self.model = model

    def forward(self, images: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.model(self.cloak(images), *args, **kwargs)
