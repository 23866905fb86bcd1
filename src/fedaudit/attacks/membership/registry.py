"""The built-in membership attacks, in the order of a report."""

from fedaudit.attacks.membership.attack import MembershipAttack
from fedaudit.attacks.membership.hash_evasion import HashEvasion
from fedaudit.attacks.membership.lira import Lira
from fedaudit.attacks.membership.rmia import Rmia
from fedaudit.attacks.membership.shadow_classifier import ShadowClassifier
from fedaudit.attacks.membership.simple import Confidence, Entropy, Loss, ModifiedEntropy
from fedaudit.attacks.membership.trajectory import LocalTrajectory, PeerTrajectory, Trajectory
from fedaudit.attacks.membership.two_query import TwoQuery
from fedaudit.attacks.membership.update_alignment import UpdateAlignment

ATTACKS: tuple[MembershipAttack, ...] = (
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
