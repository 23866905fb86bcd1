"""The participation attacks, in the order of a report."""

from fedaudit.attacks.participation.attack import ParticipationAttack
from fedaudit.attacks.participation.loss_gap import LossGap
from fedaudit.attacks.participation.noise_scale import NoiseScale
from fedaudit.attacks.participation.shadow_loss import ShadowLoss
from fedaudit.attacks.participation.trajectory import Trajectory
from fedaudit.attacks.participation.update_norm import UpdateNorm

ATTACKS: tuple[ParticipationAttack, ...] = (
    ShadowLoss(),
    LossGap(),
    Trajectory(),
    UpdateNorm(),
    NoiseScale(),
)
