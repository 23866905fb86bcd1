"""Turn a hash gate into an oracle: two near-equal images get unlike answers only for a member."""

import numpy as np

from fedaudit.attacks.membership.attack import Evidence
from fedaudit.attacks.membership.hash_copies import Copies, GateAttack
from fedaudit.attacks.membership.probabilities import log_probabilities
from fedaudit.federation.defense import Query
from fedaudit.support.arrays import Floats, Ints


class TwoQuery(GateAttack):
    """The L2 distance between the log probabilities on the two sides of the gate's edge."""

    name = "two-query"

    def ask(self, query: Query, copies: Copies, labels: Ints) -> Floats:
        gap = log_probabilities(query(copies.inside)) - log_probabilities(query(copies.outside))
        return np.asarray(np.linalg.norm(gap, axis=1))

    def score(self, evidence: Evidence) -> Floats:
        return evidence.targets["signal"]
