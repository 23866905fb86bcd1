"""The ε of a user's `federation.train` that uses Opacus, from running it under watch."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.federation.guarantee import OBSERVERS, Guarantee, NoGuarantee, Observer
from fedaudit.federation.network import Network
from fedaudit.federation.own_loop import run_loop
from fedaudit.federation.training import ClientFit, LocalTraining, Trainer
from fedaudit.models.foreign import ForeignModule
from fedaudit.privacy.accounting import weakest
from fedaudit.privacy.accounting_runs import Charge, guarantee_for
from fedaudit.privacy.opacus_round import cost_of
from fedaudit.privacy.opacus_watch import Breach, OpacusWatch, explain
from fedaudit.privacy.plan import DEFAULT_DELTA
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError
from fedaudit.support.seeding import derive_seed
from fedaudit.support.usercode import CodeInFile, UserCode

_SAME: dict[str, Any] = {"rtol": 1e-4, "atol": 1e-7}
"""Sums on a GPU differ this much from one run to the next."""
_DISTINCTIVE_DRAWS = 20
_SEEDING = ("manual_seed", "set_seed", "seed_everything", "set_determinism")
_ASSUMPTIONS = (
    "Opacus's noise and batches come from PyTorch's generator, whose seed stays secret.",
    "A client's size, from which its sampling rate and weight come, is public.",
    "The loop uses a record for nothing but its own gradient, as it did in the watched run.",
    "Where clients differ in ε, this is the largest.",
)


class WatchedLoop(Trainer):
    """Trains by the user's function, and keeps what each client's rounds cost."""

    def __init__(self) -> None:
        self.breaches: set[Breach] = set()
        self._rounds: list[tuple[int, int, float, float]] = []
        self._noises: set[tuple[float, ...]] = set()

    def __call__(self, network: Network, training: LocalTraining, fit: ClientFit) -> Tensor:
        assert training.own_loop
        if isinstance(network.load(fit.start), ForeignModule):  # Opacus trains PyTorch alone.
            self.breaches.add(Breach.NO_STEP)
            return run_loop(training.own_loop, network, fit)
        watch, weights = _watched(OpacusWatch, training.own_loop, network, fit)
        self.breaches |= watch.breaches
        for step in watch.steps:
            if step.noise in self._noises and any(step.noise):
                self.breaches.add(Breach.SEEDED)
            self._noises.add(step.noise)
            if step.draw.out_of > len(fit.records):
                self.breaches.add(Breach.MORE_RECORDS)
        if not self.breaches and not self._rounds:
            self.breaches |= set(_probe(training.own_loop, network, fit, watch))
        if not watch.breaches:
            cost = cost_of(watch.steps, None, DEFAULT_DELTA)
            self._rounds.append((fit.client, cost.steps, cost.rate, cost.noise_multiplier))
        return weights

    def arrays(self) -> dict[str, Array]:
        """Return what was seen, in the form that `loop_guarantee` reads."""
        names = sorted(breach.name for breach in self.breaches)
        return {"rounds": np.array(self._rounds).reshape(-1, 4), "breaches": np.array(names, str)}


def loop_guarantee(
    runs: Sequence[Mapping[str, Array]], observers: tuple[Observer, ...] = OBSERVERS
) -> Guarantee | NoGuarantee | None:
    """Return what holds of every client in these watched runs, or None if none used Opacus."""
    breaches = {Breach[name] for run in runs for name in run["breaches"].tolist()}
    if breaches == {Breach.NO_STEP} and not any(len(run["rounds"]) for run in runs):
        return None
    if breaches:
        return NoGuarantee(f"The Opacus loop of federation.train has no ε: {explain(breaches)}")
    clients: dict[tuple[int, int], list[Charge]] = defaultdict(list)
    for place, run in enumerate(runs):
        for client, steps, rate, noise in run["rounds"].tolist():
            clients[place, client].append(Charge(int(steps), rate, noise))
    distinct = dict.fromkeys(map(tuple, clients.values()))
    return weakest(
        [guarantee_for(own, DEFAULT_DELTA, "record", observers, _ASSUMPTIONS) for own in distinct]
    )


class _UnderWatch(UserCode):
    """The user's function, with a watch on the model that it is given."""

    def __init__(self, code: UserCode, kind: type[OpacusWatch]) -> None:
        super().__init__(code.name, code.place, code.home)
        self._code, self._kind = code, kind

    @property
    def fingerprint(self) -> str:
        return self._code.fingerprint

    def load(self) -> Any:
        train = self._code.load()

        def watched(model: nn.Module, *others: Any) -> Any:
            self.watch = self._kind(model)
            with self.watch.watching():
                return train(model, *others)

        return watched

    def blame(self, error: BaseException, doing: str) -> InputError:
        return self._code.blame(error, doing)


def _watched(
    kind: type[OpacusWatch], code: UserCode, network: Network, fit: ClientFit
) -> tuple[OpacusWatch, Tensor]:
    under = _UnderWatch(code, kind)
    weights, watch = run_loop(under, network, fit), under.watch
    # The function may return other weights than those that it trained.
    sent = network.layout.views(weights).items()
    if watch.steps and not all(own.equal(watch.end[n].to(own)) for n, own in sent):
        watch.breaches.add(Breach.OTHER_CHANGE)
    return watch, weights


def _probe(code: UserCode, network: Network, fit: ClientFit, seen: OpacusWatch) -> Iterator[Breach]:
    """Yield the breaches that show only when a round is trained again with one thing changed."""
    reseeded = replace(fit, seed=derive_seed(fit.seed, "again"), state={})
    again, _ = _watched(OpacusWatch, code, network, reseeded)
    first, second = ([step.draw.indices for step in watch.steps] for watch in (seen, again))
    is_left_to_chance = seen.steps[0].draw.rate < 1 and sum(map(len, first)) > _DISTINCTIVE_DRAWS
    # The audit seeds each round afresh, and so would hide a seed that is set before or after it.
    is_seeded = seen.last_seed == again.last_seed or _seeds_on_import(code)
    if is_seeded or (is_left_to_chance and first == second) or _noises(seen) & _noises(again):
        yield Breach.SEEDED

    usual, end = _watched(_Scripted, code, network, replace(fit, state={}))
    # The rarest records are those that a loop would weigh up or repeat.
    labels = fit.records.labels
    order = np.argsort(np.bincount(labels)[labels], kind="stable")
    swapped, positions = order[: max(1, len(order) // 8)], np.arange(len(order))
    positions[swapped] = order[-1]
    changed = replace(fit, records=fit.records.take(positions), state={})
    other, other_end = _watched(_Scripted, code, network, changed)
    if _differing(usual, other) > len(swapped) or not torch.allclose(end, other_end, **_SAME):
        yield Breach.RECORDS_MIX

    shorter, _ = _watched(_ScriptedShorter, code, network, replace(fit, state={}))
    if usual.steps and shorter.steps and (count := len(shorter.steps[0].norms)) > 1:
        ratios = usual.steps[0].norms[:count] / shorter.steps[0].norms
        # Dropout makes them differ too, but not all by one factor.
        if torch.allclose(ratios, ratios[:1], **_SAME) and abs(ratios[0] - 1) > 0.5 / (count + 1):
            yield Breach.WRONG_REDUCTION


def _seeds_on_import(code: UserCode) -> bool:
    """Return whether the function's own file sets a constant seed at its top level."""
    if not isinstance(code, CodeInFile):
        return False
    statements = ast.parse(code.sources[code.path.name]).body
    calls = (own.value for own in statements if isinstance(own, ast.Expr))
    return any(
        ast.unparse(call.func).endswith(_SEEDING)
        and not any(isinstance(part, ast.Call) for part in ast.walk(call) if part is not call)
        for call in calls
        if isinstance(call, ast.Call)
    )


def _noises(watch: OpacusWatch) -> set[tuple[float, ...]]:
    return {step.noise for step in watch.steps}


def _differing(one: OpacusWatch, other: OpacusWatch) -> float:
    """Return how many of the loader's records had another gradient, or infinity if all may."""
    courses = [
        [(step.draw, step.noise_multiplier, step.clip_norm, len(step.norms)) for step in own.steps]
        for own in (one, other)
    ]
    if courses[0] != courses[1] or one.breaches or other.breaches:
        return np.inf
    moved: set[int] = set()
    for step, twin in zip(one.steps, other.steps, strict=True):
        is_same = torch.isclose(step.norms, twin.norms, **_SAME).tolist()
        moved.update(at for at, same in zip(step.draw.indices, is_same, strict=True) if not same)
    return len(moved)


class _Scripted(OpacusWatch):
    """Fixes the batches, the dropout and the updates, so that only the records can differ.

    Each epoch goes through every record once, and each update is the noise alone.
    """

    left_out = 0

    def batches(self, sampler: Any, usual: Iterator[list[int]]) -> Iterator[list[int]]:
        for batch in np.array_split(np.arange(sampler.num_samples), len(sampler)):
            torch.manual_seed(len(self.steps))
            yield batch[: max(1, len(batch) - self.left_out)].tolist()

    def noise(self, std: float, like: Tensor, usual: Callable[[], Tensor]) -> Tensor:
        generator = torch.Generator().manual_seed(len(self.steps))
        return torch.randn(like.shape, generator=generator).mul_(std).to(like)

    def before_update(self, optimizer: Any, noises: list[Tensor]) -> None:
        scale = optimizer.expected_batch_size if optimizer.loss_reduction == "mean" else 1
        for parameter, noise in zip(optimizer.params, noises, strict=True):
            parameter.grad = noise.view_as(parameter) / scale


class _ScriptedShorter(_Scripted):
    left_out = 1
