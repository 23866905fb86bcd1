"""The built-in attacks on reconstruction, in the order of a report."""

from fedaudit.attacks.reconstruction.dense_readout import DenseReadout
from fedaudit.attacks.reconstruction.gradient_matching import GradientMatching
from fedaudit.attacks.reconstruction.label_counts import LabelCounts
from fedaudit.attacks.reconstruction.token_readout import TokenReadout
from fedaudit.attacks.reconstruction.traps import TrapWeights
from fedaudit.attacks.reconstruction.view import ReconstructionAttack

ATTACKS: tuple[ReconstructionAttack, ...] = (
    LabelCounts(),
    DenseReadout(),
    GradientMatching(),
    TokenReadout(),
    TrapWeights(),
)
