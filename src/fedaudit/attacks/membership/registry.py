"""The built-in membership attacks, in the order of a report."""

from fedaudit.attacks.attack import Attack
from fedaudit.attacks.membership.hash_gate import HashEvasion, TwoQuery
from fedaudit.attacks.membership.lira import Lira
from fedaudit.attacks.membership.rmia import Rmia
from fedaudit.attacks.membership.shadow_classifier import ShadowClassifier
from fedaudit.attacks.membership.simple import Confidence, Entropy, Loss, ModifiedEntropy
from fedaudit.attacks.membership.trajectory import LocalTrajectory, PeerTrajectory, Trajectory
from fedaudit.attacks.membership.update_alignment import UpdateAlignment

ATTACKS: tuple[Attack, ...] = (
    Loss(),
    Confidence(),
    Entropy(),
    ModifiedEntropy(),
    ShadowClassifier(),
    Lira(),
    Rmia(),
    HashEvasion(),
    TwoQuery(),
    Trajectory(),
    PeerTrajectory(),
    UpdateAlignment(),
    LocalTrajectory(),
)
