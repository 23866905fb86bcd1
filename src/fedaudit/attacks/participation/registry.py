"""The built-in participation attacks, in the order of a report."""

from fedaudit.attacks.attack import Attack
from fedaudit.attacks.participation.losses import LossGap, ShadowLoss, Trajectory
from fedaudit.attacks.participation.steps import NoiseScale, UpdateNorm

ATTACKS: tuple[Attack, ...] = (ShadowLoss(), LossGap(), Trajectory(), UpdateNorm(), NoiseScale())
