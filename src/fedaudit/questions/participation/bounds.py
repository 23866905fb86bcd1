"""Lower bounds on a client's ε from the ordinary participation attacks."""

from fedaudit.defenses.dp.accounted import DEFAULT_DELTA
from fedaudit.defenses.global_dp import GlobalDP
from fedaudit.federation.guarantee import Relation
from fedaudit.questions.arm import Arm
from fedaudit.questions.epsilon.claims import SHARES, Challenge, matching
from fedaudit.questions.guarantees import arm_guarantees
from fedaudit.questions.participation.pairs import TargetPair
from fedaudit.questions.participation.sample import Played
from fedaudit.stats.epsilon import epsilon_from_trials


def challenge(arm: Arm, played: Played, attacks: int) -> Challenge:
    """Test the arm's claim against a game. `attacks` counts all that are tried on the arm."""
    claim = matching(arm_guarantees(arm), "client", relations(arm, played.pair), played.observer)
    bound = epsilon_from_trials(
        played.calibration_scores,
        played.calibration_truth,
        played.scores,
        played.truth,
        claim.delta if claim else DEFAULT_DELTA,
        comparisons=attacks * (SHARES if claim else 1),
    )
    name = f"{played.attack.name} on {arm.client_names[played.pair.target]}"
    return Challenge(name, bound, claim)


def relations(arm: Arm, pair: TargetPair) -> list[Relation]:
    """Return the relations under which the game's two federations are neighbours."""
    if pair.stand_in:
        return ["replace"]
    # Its mean is over those who answer, so an absent client is not a zeroed one.
    if any(isinstance(defense, GlobalDP) for defense in arm.defenses):
        return []
    return ["zero-out", "add-or-remove"]
