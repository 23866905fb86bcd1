"""The trainer that runs the user's `federation.train`, and the trial that finds its faults."""

import copy
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fedaudit.data.naming import listing
from fedaudit.federation.network import Network
from fedaudit.federation.plain import seeded_layers
from fedaudit.federation.records import Records
from fedaudit.federation.training import ClientFit, LocalTraining, Trainer
from fedaudit.models.factory import ModelFactory
from fedaudit.support.errors import InputError
from fedaudit.support.randomness import seeded_globals
from fedaudit.support.seeding import derive_seed
from fedaudit.support.usercode import UserCode
from fedaudit.tasks.task import Inputs

PLACE = "federation.train"
MOST_IMPORT_SECONDS = 60.0
_TRIAL_RECORDS = 256
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class TrainingContext:
    """The third argument of an own training function."""

    round: int
    """Counted from 1."""
    client: int
    """Counted from 0."""
    device: torch.device
    """Where the model is. The dataset's tensors are on the CPU."""
    state: dict[str, Any]
    """What this client keeps between rounds, such as an optimiser."""


class ClientDataset(Dataset[tuple[Inputs, Tensor]]):
    """A client's records in their stored order, each as the model's input and the loss's target."""

    def __init__(self, factory: ModelFactory, records: Records) -> None:
        self.factory, self.records = factory, records

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> tuple[Inputs, Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Inputs, Tensor]]:
        """A `DataLoader` asks for a whole batch by this, which is much faster."""
        task, positions = self.factory.task, np.array([int(index) for index in indices])
        inputs = self.factory.taken(task.inputs(self.records.features(positions)))
        rows = inputs if isinstance(inputs, Tensor) else zip(*inputs, strict=True)
        return list(zip(rows, task.targets(self.records.targets(positions)), strict=True))


class OwnLoopTrainer(Trainer):
    def __call__(self, network: Network, training: LocalTraining, fit: ClientFit) -> Tensor:
        assert training.own_loop
        return run_loop(training.own_loop, network, fit)


def run_loop(code: UserCode, network: Network, fit: ClientFit) -> Tensor:
    """One client's weights after the user's function has trained them."""
    context = TrainingContext(fit.number, fit.client, network.device, fit.state)
    dataset, train = ClientDataset(network.factory, fit.records), code.load()
    with (
        _lent(network.load(fit.start)) as model,
        seeded_globals(derive_seed(fit.seed, "own loop")),
        seeded_layers(fit.seed, network.device),
        torch.enable_grad(),
    ):
        try:
            train(model.train(), dataset, context)
        except (Exception, SystemExit) as error:
            raise code.blame(error, f"running {code.name}") from None
        return _trained_weights(code, network, model)


def load_loop(reference: str, base: Path) -> UserCode:
    """The function that `federation.train` names, imported within a time limit."""
    code = UserCode.read(reference, base, PLACE)
    with _import_time_limit(), seeded_globals(0):
        train = code.load()
    if not callable(train):
        remedy = "Write train(model, dataset, context), which trains the model in place"
        raise InputError.at(PLACE, f"'{code.name}' is not a function", remedy)
    return code


def try_loop(code: UserCode, factory: ModelFactory, records: Records) -> list[str]:
    """Train on some records for two rounds. Raises `InputError`, or gives any warnings."""
    try:
        return _try_rounds(code, factory, records.take(slice(_TRIAL_RECORDS)))
    except InputError:
        if len(records) <= _TRIAL_RECORDS:
            raise
        # A loop may need more than a sample, as with a large batch and `drop_last`.
        return _try_rounds(code, factory, records)


def _try_rounds(code: UserCode, factory: ModelFactory, records: Records) -> list[str]:
    network, state = Network(factory, 0), dict[str, Any]()
    weights, fixed = network.initial, _fixed_arrays(network)
    for number in (1, 2):
        weights = run_loop(code, network, ClientFit(0, weights, records, 0, number, state))
    if not weights.isfinite().all():
        raise _refusal(code, "leaves a NaN or an infinity in the model", "Lower its learning rate")
    if moved := [n for n, array in _fixed_arrays(network).items() if not array.equal(fixed[n])]:
        cause = f"changes {listing(moved, _NAMES_SHOWN)}, which the model freezes"
        raise _refusal(code, cause, "Unfreeze them in the model, or leave them alone")
    if not weights.equal(network.initial):
        return []
    return [
        f"In a trial, {code.name} left the model as it was. It has to train the model that it is "
        "given, in place: a copy, or what it returns, is not audited."
    ]


def _fixed_arrays(network: Network) -> dict[str, Tensor]:
    parameters = network.load(network.initial).named_parameters()
    return {n: p.detach().clone() for n, p in parameters if n not in network.layout.by_name}


@contextmanager
def _lent(module: nn.Module) -> Iterator[nn.Module]:
    """A copy that shares its tensors with the module.

    Hooks and wrappers end with the copy, and an optimiser in the client's state stays bound.
    """
    tensors = [*module.parameters(), *module.buffers()]
    kept = [(tensor, tensor.data, tensor.requires_grad) for tensor in tensors]
    try:
        yield copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})
    finally:
        for tensor, data, requires_grad in kept:
            tensor.grad, tensor.data = None, data
            tensor.requires_grad_(requires_grad)
            vars(tensor).clear()


def _trained_weights(code: UserCode, network: Network, model: nn.Module) -> Tensor:
    arrays = dict(model.named_parameters()) | dict(model.named_buffers())
    slots = network.layout.slots
    if lost := [s.name for s in slots if s.name not in arrays or arrays[s.name].shape != s.shape]:
        cause = f"removes or reshapes {listing(lost, _NAMES_SHOWN)}"
        raise _refusal(code, cause, "Build the final layers in the model's own function")
    if added := sorted(dict(model.named_parameters()).keys() - network.array_names):
        cause = f"adds {listing(added, _NAMES_SHOWN)} to the model"
        raise _refusal(code, cause, "Build the final layers in the model's own function")
    return network.layout.pack(arrays).to(network.device)


def _refusal(code: UserCode, cause: str, remedy: str) -> InputError:
    source = getattr(code.load(), "__code__", None)
    line = f" ({Path(source.co_filename).name}, line {source.co_firstlineno})" if source else ""
    return InputError.at(PLACE, f"{code.name}{line} {cause}", remedy)


class ImportTimeout(SystemExit):
    """No `except Exception` in the user's file can swallow it."""


@contextmanager
def _import_time_limit() -> Iterator[None]:
    if not hasattr(signal, "SIGALRM") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def give_up(*_: object) -> None:
        raise ImportTimeout(
            f"it still ran after {MOST_IMPORT_SECONDS:g} seconds. Code that starts a client or "
            'trains belongs under `if __name__ == "__main__":`'
        )

    earlier = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, MOST_IMPORT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
