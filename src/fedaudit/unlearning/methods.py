"""The methods by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from fedaudit.unlearning.federaser import federaser
from fedaudit.unlearning.rapid_retrain import rapid_retrain
from fedaudit.unlearning.requests import Request
from fedaudit.unlearning.settings import MethodName, MethodSettings
from fedaudit.unlearning.sga_ewc import sga_ewc
from fedaudit.unlearning.trained import Trained, Unlearned


@dataclass(frozen=True)
class Method:
    unlearn: Callable[[Trained, Request, MethodSettings, int], Unlearned]
    trainings: float
    """Roughly what one request costs, in trainings of the whole federation."""
    stores_updates: bool = False


def retrain(trained: Trained, request: Request, settings: MethodSettings, seed: int) -> Unlearned:
    """Train again from the same start without the data: the yardstick for the others."""
    rounds = trained.simulator(request.remaining(trained.clients), seed)
    return Unlearned(trained.run, trained.run_of(rounds))


METHODS: Mapping[MethodName, Method] = {
    "sga-ewc": Method(sga_ewc, 0.05),
    "federaser": Method(federaser, 0.35, stores_updates=True),
    "rapid-retrain": Method(rapid_retrain, 2.5),
    "retrain": Method(retrain, 1.0),
}
