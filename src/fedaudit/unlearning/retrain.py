"""`retrain`: train again from the same start without the data. The yardstick for the others."""

from fedaudit.unlearning.requests import Request
from fedaudit.unlearning.settings import MethodSettings
from fedaudit.unlearning.trained import Run, Trained, Unlearned


def retrain(trained: Trained, request: Request, settings: MethodSettings, seed: int) -> Unlearned:
    rounds = trained.simulator(request.remaining(trained.clients), seed)
    return Unlearned(trained.run, Run.of(rounds, trained.watched))
