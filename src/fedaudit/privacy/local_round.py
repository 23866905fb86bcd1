"""One site's round of DP-SGD (Abadi et al. 2016), for the simulator and for a real site alike."""

from collections.abc import Sequence

import torch
from torch import nn

from fedaudit.federation.plain import add_proximal_gradient, make_optimizer, trainable
from fedaudit.federation.training import LocalTraining
from fedaudit.privacy.gradients.clipper import Clipper, Loader
from fedaudit.privacy.gradients.forms import Sums
from fedaudit.privacy.plan import SitePlan
from fedaudit.privacy.randomness import Randomness
from fedaudit.privacy.units import UnitIndex


def train_round(
    clipper: Clipper,
    load: Loader,
    units: UnitIndex,
    plan: SitePlan,
    training: LocalTraining,
    randomness: Randomness,
) -> None:
    """Train the clipper's model in place for one round.

    Each step draws whole units by Poisson sampling, clips the sum of each unit's gradients, and
    adds noise (Charles et al. 2024). The accounting is then that of a single record.

    Args:
        clipper: The model with its loss.
        load: Reads the site's records.
        units: The site's units. Nothing but the clipped sums depends on them.
        plan: The steps, the rate, the clip norm and the noise.
        training: The optimiser and its settings for this round.
        randomness: The source of the batches and the noise.
    """
    parameters = trainable(clipper.objective)
    anchors = [p.detach().clone() for p in parameters] if training.proximal_mu else []
    optimizer = make_optimizer(parameters, training)
    for _ in range(plan.steps):
        drawn = units.records_of(randomness.poisson_sample(len(units), plan.rate))
        sums = clipper.clipped_sum(load, *drawn, plan.clip_norm)
        set_noisy_gradients(parameters, sums, plan, randomness)
        if anchors:
            add_proximal_gradient(parameters, anchors, training.proximal_mu)
        optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def set_noisy_gradients(
    parameters: Sequence[nn.Parameter], sums: Sums, plan: SitePlan, randomness: Randomness
) -> None:
    """Set each gradient to its noisy sum over the planned batch. An empty batch gets noise too."""
    noise = randomness.normal(sum(parameter.numel() for parameter in parameters))
    noise *= plan.gradient_noise
    for parameter, own in zip(
        parameters, noise.split([p.numel() for p in parameters]), strict=True
    ):
        gradient = own.view(parameter.shape)
        if parameter in sums:
            gradient.add_(sums[parameter].to(gradient), alpha=1 / plan.expected_batch)
        if not parameter.is_contiguous():  # A fused optimiser needs the parameter's own strides.
            gradient = torch.empty_like(parameter).copy_(gradient)
        parameter.grad = gradient.to(parameter)
