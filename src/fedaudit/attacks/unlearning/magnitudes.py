"""ULIA on an observer's view, and the baselines that read the same rows in the same way."""

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.unlearning.ulia import estimate_gradient, label_scores
from fedaudit.attacks.unlearning.view import ParticipantView, ServerView
from fedaudit.support.arrays import Floats


def gradient(view: ServerView, *, history: bool = True) -> Tensor:
    """G over all the parameters."""
    rate = view.rate if history else 1.0
    estimate = estimate_gradient(view.local.delta, view.shared.delta, view.weight, rate)
    return estimate[: view.network.layout.parameters]


def ulia(view: ServerView, *, history: bool = True) -> Floats:
    return label_scores(view.output.rows(gradient(view, history=history)))


def local_only(view: ServerView) -> Floats:
    return label_scores(view.output.rows(view.local.delta))


def global_only(view: ParticipantView) -> Floats:
    return label_scores(view.output.rows(view.shared.delta))


def random_direction(view: ServerView, rng: np.random.Generator) -> Floats:
    """Steps 3 and 4 on a random G that has the real one's norm in the output layer."""
    real = view.output.rows(gradient(view))
    direction = torch.from_numpy(rng.standard_normal(real.shape))
    return label_scores(direction * float(real.double().norm() / direction.norm()))
