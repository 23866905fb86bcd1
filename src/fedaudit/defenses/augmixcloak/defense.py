"""AugMixCloak as an arm of an audit: each served model stands behind its owner's `Cloak`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import model_validator

from fedaudit.data.hash_index import distinct
from fedaudit.data.phash import NO_HASHES, Hashes, Pixels, phash
from fedaudit.defenses.augmixcloak.augment import Batch, operations_for
from fedaudit.defenses.augmixcloak.cloak import Cloak
from fedaudit.defenses.augmixcloak.inputs import CHANNELS
from fedaudit.defenses.augmixcloak.operations import DRAWS, OPERATIONS
from fedaudit.defenses.augmixcloak.prototypes import class_prototypes
from fedaudit.defenses.augmixcloak.settings import CloakSettings
from fedaudit.federation.defense import Defense, Host, Query, Setup
from fedaudit.federation.records import Records
from fedaudit.support.arrays import Array, Floats
from fedaudit.support.errors import Fault
from fedaudit.support.memo import Memo
from fedaudit.support.settings import Probability

_batches: Memo[Batch] = Memo(1 << 27)
_hashes: Memo[Hashes] = Memo(1 << 18)


class AugMixCloak(CloakSettings, Defense):
    """A query that the gate picks is augmented and fused with a prototype before it is answered."""

    name: ClassVar[str] = "augmixcloak"
    reads_records: ClassVar[bool] = True

    tune: bool = False
    """Search for `alpha`, `counts` and `weights` on calibration federations."""
    aim: Literal["f1", "auc"] = "f1"
    """What the tuner lowers: the paper's four F1 scores to 0.5, or the strongest attack's AUC."""
    max_accuracy_loss: Probability = 0.01
    """How much test accuracy the tuner may give up."""
    picture: bool = False
    """Show some test images before and after in the report, which then holds records."""

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        idle = ("alpha", "counts", "weights") if self.tune else ("aim", "max_accuracy_loss")
        defaults = type(self).model_fields
        if given := " and ".join(k for k in idle if getattr(self, k) != defaults[k].default):
            if self.tune:
                raise ValueError(f"the tuner would replace {given}. Remove either tune or {given}")
            raise ValueError(f"only the tuner reads {given}. Set tune = true, or remove {given}")
        return self

    def faults(self, setup: Setup) -> list[Fault]:
        if faults := setup.model.task.class_faults("", self.name, "Use a defence such as dp-sgd"):
            return faults
        shape = setup.model.input_shape
        if len(shape) != 3:
            cause = "augmixcloak works on images, and these records are rows of numbers"
            return [Fault("", cause, "Use another defence, such as dp-sgd or confidence-clipping")]
        if shape[0] not in CHANNELS:
            cause = (
                f"augmixcloak works on grey or colour images, and these have {shape[0]} channels"
            )
            return [Fault("", cause, "Give images of 1 or 3 channels, or use another defence")]
        return []

    def caveats(self, setup: Setup) -> Sequence[str]:
        if self.gate == "always":
            return ()
        reader = (
            "The server, which collects" if setup.federation.has_server else "A neighbour, given"
        )
        return (
            f"{reader} a client's hash list, can look up any image in it, and so learns "
            "whether it was trained on without asking the model.",
        )

    def at_query(self, query: Query, host: Host) -> Query:
        return self.cloak(host).wrap(query)

    def cloak(self, host: Host) -> Cloak:
        """Build the host's cloak as `Cloak.build` and `with_neighbors` do, with no copies."""
        own = host.own
        prototypes = class_prototypes(own.source, own.rows, own.labels, host.num_classes)
        if self.gate == "always":
            return Cloak(self, prototypes, NO_HASHES, NO_HASHES, _remembered)
        return Cloak(
            self, prototypes, _hash_list([own]), _hash_list(host.aggregation_group), _remembered
        )

    def disturbance(self, like: Pixels) -> Callable[[Hashes], Floats]:
        """Return a function that estimates how far each hash's operations move such images.

        It needs no secret, so an attacker can use it.
        """
        draws = np.linspace(0, 1, len(like) * DRAWS, endpoint=False).reshape(-1, DRAWS)
        moved = [np.abs(change(like, draws) - like.astype(float)).mean() for change in OPERATIONS]
        by_step = np.array([*moved, 0.0])
        return lambda hashes: by_step[operations_for(hashes, self)].sum(axis=1)


def _remembered(images: Array) -> Batch:
    return _batches.get([images], images.size, partial(Batch, images))


def _hash_list(holdings: Sequence[Records]) -> Hashes:
    blocks = (held.features(block) for held in holdings for block in held.blocks())
    lists = [_hashes.get([images], 8 * len(images), partial(phash, images)) for images in blocks]
    return distinct(np.concatenate([NO_HASHES, *lists]))
