"""What FedEraser's server keeps of the training: the clients' updates of every second round."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fedaudit.federation.layout import Layout
from fedaudit.federation.round import Round

INTERVAL = 2
MOST_BYTES_IN_MEMORY = 2**26


class StoredUpdates:
    """Of later rounds the replay reads only each array's norm, so only the first is kept whole.

    Beyond `most_bytes` that round goes to a private temporary file, which ends with this object.
    """

    def __init__(self, layout: Layout, most_bytes: int = MOST_BYTES_IN_MEMORY) -> None:
        self._layout = layout
        self._file = tempfile.SpooledTemporaryFile(most_bytes)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.norms: list[dict[int, Tensor]] = []
        """For each kept round and each of its senders, the norm of each array's update."""

    def keeping(self, rounds: Iterable[Round]) -> Iterator[Round]:
        """Pass the rounds on, and store what a replay needs."""
        for each in rounds:
            if (each.number - 1) % INTERVAL == 0:
                self._keep(each)
            yield each

    def first_model(self, client: int) -> Tensor:
        """What this client sent in the first round, on the CPU."""
        size = 4 * self._layout.size
        self._file.seek(list(self.norms[0]).index(client) * size)
        return torch.frombuffer(bytearray(self._file.read(size)), dtype=torch.float32)

    def _keep(self, kept: Round) -> None:
        norms = {}
        for client, model in zip(kept.senders, kept.sent, strict=True):
            norms[client] = array_norms(model - kept.received_by(client), self._layout)
            if not self.norms:
                self._file.write(model.numpy(force=True).tobytes())
        self.norms.append(norms)


def array_norms(update: Tensor, layout: Layout) -> Tensor:
    return torch.stack([update[slot.span].norm() for slot in layout.slots])
