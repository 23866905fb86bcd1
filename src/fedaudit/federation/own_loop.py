"""The trainer that runs the user's `federation.train`, and the trial that finds its faults."""

import copy
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.data.naming import listing
from fedaudit.federation.client_dataset import ClientDataset
from fedaudit.federation.loop_probes import BroadcastWatcher, CallWatcher
from fedaudit.federation.loop_result import Arrays, arrays_in, returned_arrays
from fedaudit.federation.network import Network
from fedaudit.federation.plain import seeded_layers
from fedaudit.federation.records import Records
from fedaudit.federation.settings import FederationSettings
from fedaudit.federation.training import ClientFit, LocalTraining, Trainer
from fedaudit.models.adapt import restore_training_outputs
from fedaudit.models.factory import ModelFactory
from fedaudit.models.foreign import ForeignModule
from fedaudit.support.errors import InputError, raise_faults
from fedaudit.support.randomness import seeded_globals
from fedaudit.support.seeding import derive_seed
from fedaudit.support.settings import InMemory
from fedaudit.support.usercode import UserCode

PLACE = "federation.train"
AUDITED_ROUND = ContextVar[int | None]("audited_round", default=None)
"""The round's number while an audit runs the user's function, whose updates then go nowhere."""
MOST_IMPORT_SECONDS = 60.0
_TRIAL_RECORDS = 256
_NAMES_SHOWN = 3
_LOOP_KEYS = {
    *("optimizer", "learning_rate", "schedule", "momentum", "weight_decay", "max_grad_norm"),
    *("label_smoothing", "class_weights", "augment", "precision"),
}
"""A spec with any of these describes the built-in loop, and not a model's own `fit`."""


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


@dataclass(frozen=True)
class NativeFit:
    """Stands for the training function of a model that has a `fit` of its own."""

    epochs: int
    batch_size: int


class OwnLoopTrainer(Trainer):
    def __call__(self, network: Network, training: LocalTraining, fit: ClientFit) -> Tensor:
        assert training.own_loop
        return run_loop(training.own_loop, network, fit)


def run_loop(
    code: UserCode, network: Network, fit: ClientFit, watcher: Callable[..., None] | None = None
) -> Tensor:
    """Return one client's weights after the user's function has trained them.

    `watcher` is shown each call that the function makes to a PyTorch model.
    """
    context = TrainingContext(fit.number, fit.client, network.device, fit.state)
    factory, train = network.factory, code.load()
    with (
        _lent(network.load(fit.start)) as module,
        seeded_globals(derive_seed(fit.seed, "own loop")),
        seeded_layers(fit.seed, network.device),
        torch.enable_grad(),
        _audited(fit.number),
    ):
        foreign = module if isinstance(module, ForeignModule) else None
        arrange = foreign.native_inputs if foreign else None
        dataset = ClientDataset(factory, fit.records, arrange)
        model = foreign.native() if foreign else _prepared(module, factory, watcher)
        try:
            if foreign and isinstance(train, NativeFit):
                foreign.fit(model, dataset.as_pairs(), train.epochs, train.batch_size)
                returned = None
            else:
                returned = train(model, dataset, context)
        except (Exception, SystemExit) as error:
            raise code.blame(error, f"running {code.name}") from None
        return _trained_weights(code, network, fit.start, module, model, returned)


@contextmanager
def _audited(number: int) -> Iterator[None]:
    token = AUDITED_ROUND.set(number)
    try:
        yield
    finally:
        AUDITED_ROUND.reset(token)


def _prepared(
    module: nn.Module, factory: ModelFactory, watcher: Callable[..., None] | None
) -> nn.Module:
    """Return the module in training mode, taking inputs as stored or as the items have them."""
    restore_training_outputs(module)
    if watcher and factory.settings.kind != "hf":
        module.register_forward_pre_hook(watcher, prepend=True, with_kwargs=True)
    if layouts := factory.item_layouts:
        module.register_forward_pre_hook(layouts.as_stored, prepend=True)
    return module.train()


def loop_for(
    given: UserCode | None, factory: ModelFactory, federation: FederationSettings
) -> UserCode | None:
    """Return what trains a client: the user's function, the model's own `fit`, or None.

    None stands for the built-in loop. Raises `InputError` if that cannot train this model.
    """
    if given is None and factory.needs_own_loop:
        raise InputError(factory.needs_own_loop)
    if given or factory.settings.kind != "own" or _LOOP_KEYS & federation.model_fields_set:
        return given
    module = factory.build(0)
    if not (isinstance(module, ForeignModule) and module.can_fit):
        return None
    fit = NativeFit(federation.local_epochs, federation.batch_size)
    return UserCode.read(InMemory(fit, "the model's fit"), Path(), "model.name")


def load_loop(reference: str, base: Path) -> UserCode:
    """Import the function that `federation.train` names, within a time limit."""
    code = UserCode.read(reference, base, PLACE)
    with _import_time_limit(), seeded_globals(0):
        train = code.load()
    if not callable(train):
        remedy = "Write train(model, dataset, context), which trains the model in place"
        raise InputError.at(PLACE, f"'{code.name}' is not a function", remedy)
    return code


def try_loop(code: UserCode, factory: ModelFactory, records: Records) -> None:
    """Train for two rounds on a sample. Raises `InputError` for training that cannot be audited."""
    try:
        _try_rounds(code, factory, records.take(slice(_TRIAL_RECORDS)))
    except InputError:
        if len(records) <= _TRIAL_RECORDS:
            raise
        # A loop may need more than a sample, as with a large batch and `drop_last`.
        _try_rounds(code, factory, records)


def _try_rounds(code: UserCode, factory: ModelFactory, records: Records) -> None:
    network, state = Network(factory, 0), dict[str, Any]()
    fixed, calls, broadcasts = _fixed_arrays(network), CallWatcher(), BroadcastWatcher()
    fit = ClientFit(0, network.initial, records, 0, 1, state)
    with broadcasts:
        first = run_loop(code, network, fit, calls)
    weights = run_loop(code, network, replace(fit, start=first, number=2))
    if not weights.isfinite().all():
        raise _refusal(code, "leaves a NaN or an infinity in the model", "Lower its learning rate")
    if moved := [n for n, array in _fixed_arrays(network).items() if not array.equal(fixed[n])]:
        cause = f"changes {listing(moved, _NAMES_SHOWN)}, which the model freezes"
        raise _refusal(code, cause, "Unfreeze them in the model, or leave them alone")
    trained = slice(network.layout.parameters)
    if weights[trained].equal(network.initial[trained]):
        remedy = "Train the model that it is given, or return the trained model or its weights"
        raise _refusal(code, "left the model as it was, in a trial of two rounds", remedy)
    faults = broadcasts.faults(PLACE) + calls.faults(PLACE, network, weights, records)
    raise_faults(_refusal(code, fault.cause, fault.remedy).faults[0] for fault in faults)
    if len(records) > 3 and not first[trained].equal(network.initial[trained]):
        _require_given_model_and_records(code, factory, records, first)


def _require_given_model_and_records(
    code: UserCode, factory: ModelFactory, records: Records, first: Tensor
) -> None:
    """Repeat the first round with another model and other records, which must give new weights."""
    network, half = Network(factory, 0), len(records) // 2
    others = records.take(np.resize(np.arange(len(records) - 1, half, -1), len(records)))
    again = run_loop(code, network, ClientFit(0, network.initial, others, 0))
    trained = slice(network.layout.parameters)
    if again[trained].equal(network.initial[trained]):
        cause = "trains the first model that it is given, and no later one"
        raise _refusal(
            code, cause, "Make the optimiser in the function, or keep it in context.state"
        )
    if again.equal(first):
        cause = "gives the same weights whatever records it is given"
        raise _refusal(code, cause, "Train on its argument `dataset`, and load no other records")


def _fixed_arrays(network: Network) -> dict[str, Tensor]:
    parameters = network.load(network.initial).named_parameters()
    return {n: p.detach().clone() for n, p in parameters if n not in network.layout.by_name}


@contextmanager
def _lent(module: nn.Module) -> Iterator[nn.Module]:
    """Yield a copy that shares its tensors with the module.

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


def _trained_weights(
    code: UserCode, network: Network, start: Tensor, module: nn.Module, model: Any, returned: Any
) -> Tensor:
    """Return the weights that the function returned, or else those that it left in its model."""
    left = arrays_in(model, module) or {}
    given = None if returned is model else returned_arrays(returned, module)
    if isinstance(returned, nn.Module) and given is not None:
        return _packed(code, network, given)
    weights = _packed(code, network, left)
    if not given:
        return weights
    sent, trained = _packed(code, network, left | given), slice(network.layout.parameters)
    if (sent - (weights - start))[trained].abs().max() <= 1e-6 * start[trained].abs().max():
        return weights  # It returned the update.
    if not sent.equal(weights) and sent[trained].norm() < (sent - start)[trained].norm():
        cause = "returns arrays that look like an update, and not like weights"
        raise _refusal(code, cause, "Return the weights after training")
    return sent


def _packed(code: UserCode, network: Network, arrays: Arrays) -> Tensor:
    slots, remedy = network.layout.slots, "Build the final layers in the model's own function"
    if lost := [s.name for s in slots if s.name not in arrays or arrays[s.name].shape != s.shape]:
        raise _refusal(code, f"removes or reshapes {listing(lost, _NAMES_SHOWN)}", remedy)
    parameters = (name for name, array in arrays.items() if isinstance(array, nn.Parameter))
    if added := sorted(set(parameters) - network.array_names):
        raise _refusal(code, f"adds {listing(added, _NAMES_SHOWN)} to the model", remedy)
    return network.layout.pack({s.name: arrays[s.name].to(network.device) for s in slots})


def _refusal(code: UserCode, cause: str, remedy: str) -> InputError:
    source = getattr(code.load(), "__code__", None)
    line = f" ({Path(source.co_filename).name}, line {source.co_firstlineno})" if source else ""
    return InputError.at(code.place, f"{code.name}{line} {cause}", remedy)


class ImportTimeout(SystemExit):
    """An import that took too long. No `except Exception` in the user's file can swallow it."""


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
