"""Slip a slightly changed copy past a hash gate, and attack the answer as if there were none."""

from fedaudit.attacks.membership.attack import Evidence
from fedaudit.attacks.membership.hash_copies import Copies, GateAttack
from fedaudit.attacks.membership.lira import likelihood_ratio
from fedaudit.attacks.membership.probabilities import log_odds
from fedaudit.federation.defense import Query
from fedaudit.support.arrays import Floats, Ints


class HashEvasion(GateAttack):
    """Our reading of the strongest ordinary attack is LiRA, with references asked the same way."""

    name = "hash-evasion"
    min_references = 1

    def ask(self, query: Query, copies: Copies, labels: Ints) -> Floats:
        return log_odds(query(copies.outside), labels)

    def score(self, evidence: Evidence) -> Floats:
        targets, references = evidence.targets["signal"], evidence.references["signal"]
        return likelihood_ratio(targets, references, evidence.coins)
