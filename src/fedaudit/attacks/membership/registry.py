"""The built-in membership attacks, in the order of a report."""

from fedaudit.attacks.attack import Attack
from fedaudit.attacks.membership.hash_gate import HashEvasion, TwoQuery
from fedaudit.attacks.membership.lira import Lira
from fedaudit.attacks.membership.matched_filter import Matching, PeerMatching
from fedaudit.attacks.membership.rmia import Rmia
from fedaudit.attacks.membership.running_statistics import PeerRunningStatistics, RunningStatistics
from fedaudit.attacks.membership.shadow_classifier import ShadowClassifier
from fedaudit.attacks.membership.simple import Confidence, Entropy, Loss, ModifiedEntropy
from fedaudit.attacks.membership.tokens import ErrorZone, MinK, StartRatio
from fedaudit.attacks.membership.touched_inputs import PeerTouchedInputs, TouchedInputs
from fedaudit.attacks.membership.trajectory import LocalTrajectory, PeerTrajectory, Trajectory
from fedaudit.attacks.membership.unmixing import PeerUnmixing, Unmixing
from fedaudit.attacks.membership.update_span import PeerUpdateSpan, UpdateSpan

ATTACKS: tuple[Attack, ...] = (
    Loss(),
    Confidence(),
    Entropy(),
    ModifiedEntropy(),
    ShadowClassifier(),
    StartRatio(),
    MinK(),
    ErrorZone(),
    Lira(),
    Rmia(),
    HashEvasion(),
    TwoQuery(),
    Trajectory(),
    PeerTrajectory(),
    PeerUnmixing(),
    PeerMatching(),
    PeerUpdateSpan(),
    PeerTouchedInputs(),
    PeerRunningStatistics(),
    Unmixing(),
    Matching(),
    LocalTrajectory(),
    UpdateSpan(),
    TouchedInputs(),
    RunningStatistics(),
)

REPLACED = {"update-alignment": Unmixing.name}
"""The attacks that a stored spec may still name, each with the one that took its place."""
