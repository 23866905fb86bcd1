"""One round of a site's own Opacus loop, paid for in its ledger."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedaudit.privacy.ledger import DEFAULT_RUN, Ledger, RoundCost, is_audited
from fedaudit.privacy.opacus_watch import Breach, NoisyStep, OpacusWatch, explain, is_unchanged
from fedaudit.privacy.plan import DEFAULT_DELTA
from fedaudit.privacy.randomness import SecretRandomness
from fedaudit.support.errors import InputError


@contextmanager
def opacus_round(
    model: nn.Module,
    *,
    ledger: str | os.PathLike[str],
    budget: float | None = None,
    rounds: int | None = None,
    run: str = DEFAULT_RUN,
    site: str | None = None,
    delta: float = DEFAULT_DELTA,
) -> Iterator[Ledger]:
    """Watch a block that trains a model with Opacus, and pay for it as one round.

    Load the server's weights before the block. Inside it, Opacus's noise and batches come from the
    operating system, so no seed repeats them. If the block fails or is refused, the model gets its
    old weights back, and its optimiser is reset. While an audit runs `federation.train`, the block
    runs as it is, and spends nothing.

    Args:
        model: The model that the block trains in place.
        ledger: The site's ledger, which is made if it is missing.
        budget: The most ε that all runs in the ledger may spend on one record.
        rounds: How many rounds the run has. Any more are refused.
        run: The name that tells this run from the ledger's others.
        site: The site's name. A ledger that bears another is refused.
        delta: The δ at which ε is stated.

    Yields:
        The ledger, whose `spent` includes this round once the block has ended.

    Raises:
        BudgetSpent: If the round passes the budget or the run's rounds.
        InputError: If the ledger is unusable, or the training has no ε. The message says why.
    """
    if rounds is not None and not (isinstance(rounds, int) and rounds >= 1):
        raise InputError.at("rounds", f"it is {rounds!r}", "Give a whole number from 1 up")
    if not (isinstance(delta, float) and 0 < delta < 1):
        raise InputError.at("delta", f"it is {delta!r}", "Give a number between 0 and 1")
    opened = Ledger(ledger, site=site, budget=budget)
    if is_audited():
        yield opened
        return
    watch = _SecretWatch(model)
    try:
        with watch.watching():
            yield opened
        if watch.steps and not is_unchanged(model, watch.end):
            watch.breaches.add(Breach.OTHER_CHANGE)
        if watch.began_with_momentum and not opened.spent.epsilon:
            watch.breaches.add(Breach.OLD_MOMENTUM)
        if watch.breaches:
            cause, _, remedy = explain(watch.breaches).partition(". ")
            raise InputError.at("opacus_round", f"the training has no ε: {cause}", remedy)
        opened.pay(cost_of(watch.steps, rounds, delta), watch.start, watch.end, run)
    except BaseException:
        model.load_state_dict(watch.start, strict=False)
        for optimizer in watch.optimizers:  # Its momentum would carry the unpaid steps onwards.
            optimizer.state.clear()
        raise


def cost_of(steps: Sequence[NoisyStep], rounds: int | None, delta: float) -> RoundCost:
    """Return the cost of a round. Where its steps differ, each counts as the worst."""
    size = max(step.draw.out_of for step in steps)
    return RoundCost(
        unit="record",
        rounds=rounds,
        steps=len(steps),
        rate=min(max(step.draw.rate for step in steps), 1.0),
        noise_multiplier=min(step.noise_multiplier for step in steps),
        delta=delta,
        clip_norm=max(step.clip_norm for step in steps),
        planned_size=size,
        size_is_counted=True,
        units_held=size,
        weight=size,
        trained_by="opacus",
    )


class _SecretWatch(OpacusWatch):
    def batches(self, sampler: Any, usual: Iterator[list[int]]) -> Iterator[list[int]]:
        secret = SecretRandomness(torch.device("cpu"))
        for _ in range(len(sampler)):
            yield secret.poisson_sample(sampler.num_samples, sampler.sample_rate).tolist()

    def noise(self, std: float, like: Tensor, usual: Callable[[], Tensor]) -> Tensor:
        drawn = SecretRandomness(like.device).normal(like.numel())
        return drawn.mul_(std).view(like.shape).to(like)
