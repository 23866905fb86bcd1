"""What a site's trainer does with a record that cannot be read, or whose loss fails."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from fedaudit.privacy.gradients.clipper import Clipper, Loader
from fedaudit.privacy.gradients.forms import Sums, add_to
from fedaudit.privacy.gradients.passes import Batch
from fedaudit.support.arrays import Ints
from fedaudit.support.errors import InputError

_LOG = logging.getLogger("fedaudit")
_NOT_THE_RECORDS_FAULT = (InputError, MemoryError, torch.OutOfMemoryError)


class ForgivingClipper(Clipper):
    """Keeps a bad record from showing itself, since a framework sends errors to the server.

    Once a run has begun, the record's unit adds nothing, as one with a NaN does. Before that, the
    cause is most likely a mistake that the site has to mend, so it is an error that quotes no
    record. Either way, the details go to the site's log.
    """

    def __init__(self, clipper: Clipper, *, has_begun: bool) -> None:
        super().__init__(clipper.objective, clipper.vectorised)
        self._has_begun = has_begun

    def clipped_sum(self, load: Loader, positions: Ints, sizes: Ints, clip_norm: float) -> Sums:
        def read(positions: Ints) -> Sequence[Batch]:
            try:
                return load(positions)
            except InputError as error:  # It is about one item, and not about the model.
                raise ValueError(str(error)) from error

        try:
            return super().clipped_sum(read, positions, sizes, clip_norm)
        except _NOT_THE_RECORDS_FAULT:
            raise
        except Exception as error:  # The dataset, the model and the loss may be anybody's code.
            failure = repr(error)
        if len(sizes) == 1:
            self._refuse_or_leave_out(positions, failure)
            return {}
        total: Sums = {}
        half = len(sizes) // 2
        parts = np.split(positions, [sizes[:half].sum()]), np.split(sizes, [half])
        for own_positions, own_sizes in zip(*parts, strict=True):
            add_to(total, self.clipped_sum(load, own_positions, own_sizes, clip_norm))
        return total

    def _refuse_or_leave_out(self, positions: Ints, failure: str) -> None:
        _LOG.warning("The dataset's items %s cannot be trained on: %s", positions.tolist(), failure)
        if not self._has_begun:
            cause = "a record cannot be read, or its loss fails, as with a label beyond the classes"
            raise InputError.at("dataset", cause, "Mend the record that the site's log names")
