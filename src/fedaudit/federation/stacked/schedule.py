"""The batches of several clients, side by side."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedaudit.federation.network import Network
from fedaudit.federation.plain import augmented
from fedaudit.federation.training import ClientFit, LocalTraining
from fedaudit.support.seeding import stream

BLOCK_BYTES = 2**21
"""Records are fetched for several steps at once, up to about this size."""


@dataclass(frozen=True, eq=False)
class Step:
    """One batch for each client that still has one, padded to a common length."""

    inputs: Tensor
    """(clients, records, ...), as a model takes them."""
    labels: Tensor
    """(clients, 1, records)."""
    shares: Tensor
    """(clients, 1, records): each record's weight in its client's loss, and 0 for padding."""
    sizes: list[int]
    """Each batch's length without padding."""


class Schedule:
    """The steps of several clients. They come largest first, so the last ones finish first."""

    def __init__(self, network: Network, training: LocalTraining, fits: Sequence[ClientFit]):
        self._device = network.device
        self._training = training
        self._fits = fits
        width = min(training.batch_size, len(fits[0].records))
        batches = [math.ceil(len(fit.records) / width) for fit in fits]
        shape = (len(fits), training.epochs * batches[0], width)
        self._rows = np.zeros(shape, np.int64)
        labels, weights = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
        for client, (fit, count) in enumerate(zip(fits, batches, strict=True)):
            records = fit.records
            # Padding repeats a record of its own batch, so it cannot bring in a NaN.
            places = np.minimum(np.arange(count * width), len(records) - 1)
            positions = fit.epoch_orders(training.epochs)[:, places].reshape(-1, width)
            steps = len(positions)
            self._rows[client, :steps] = records.rows[positions]
            labels[client, :steps] = records.labels[positions]
            weights[client, :steps].reshape(training.epochs, -1)[:, : len(records)] = 1
        self._sizes: list[list[int]] = np.count_nonzero(weights, axis=2).T.tolist()
        for client, fit in enumerate(fits):
            if (by_class := training.loss_weights(fit.records, network)) is not None:
                weights[client] *= by_class.cpu().numpy()[labels[client]]
        totals = weights.sum(axis=2, keepdims=True)
        np.divide(weights, totals, out=weights, where=totals > 0)
        each = [1] * shape[1]
        self._labels = torch.from_numpy(labels).to(self._device).split_with_sizes(each, 1)
        self._shares = torch.from_numpy(weights).to(self._device).split_with_sizes(each, 1)

    def __iter__(self) -> Iterator[Step]:
        kinds = self._training.augment
        rngs = [stream(fit.seed, "augment") for fit in self._fits] if kinds else []
        stored_type = self._fits[0].records.source.dtype
        brightest = (
            torch.tensor(float(np.iinfo(stored_type).max)) if stored_type.kind == "u" else None
        )
        steps = zip(self._sizes, self._stored(), self._labels, self._shares, strict=True)
        for sizes, stored, labels, shares in steps:
            if not sizes[-1] or max(sizes) < self._rows.shape[2]:
                sizes = [size for size in sizes if size]
                clients, width = len(sizes), max(sizes)
                stored = stored[:clients, :width]
                labels, shares = labels[:clients, :, :width], shares[:clients, :, :width]
            inputs = stored.float()
            if brightest is not None:
                inputs.div_(brightest)
            for client, (size, rng) in enumerate(zip(sizes, rngs, strict=False)):
                inputs[client, :size] = augmented(inputs[client, :size], kinds, rng)
            yield Step(inputs, labels, shares, sizes)

    def _stored(self) -> Iterator[Tensor]:
        """Yield each step's records as the data set holds them."""
        clients, steps, width = self._rows.shape
        first = self._fits[0].records.source
        length = max(1, BLOCK_BYTES // (clients * width * first[0].nbytes))
        for start in range(0, steps, length):
            rows = self._rows[:, start : start + length]
            block = np.empty((*rows.shape, *first.shape[1:]), first.dtype.newbyteorder("="))
            for client, fit in enumerate(self._fits):
                if self._sizes[start][client]:
                    block[client] = fit.records.source[rows[client]]
            yield from torch.from_numpy(block).to(self._device).unbind(1)
