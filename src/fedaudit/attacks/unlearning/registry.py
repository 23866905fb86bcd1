"""The built-in unlearning attacks, in the order of a report."""

from fedaudit.attacks.unlearning.calibrated import Calibrated, CalibratedOnGlobalModels
from fedaudit.attacks.unlearning.magnitudes import (
    GlobalOnly,
    LocalOnly,
    Prior,
    RandomDirection,
    Ulia,
)
from fedaudit.attacks.unlearning.view import UnlearningAttack

ATTACKS: tuple[UnlearningAttack, ...] = (
    Ulia(),
    Calibrated(),
    CalibratedOnGlobalModels(),
    LocalOnly(),
    GlobalOnly(),
    RandomDirection(),
    Prior(),
)
