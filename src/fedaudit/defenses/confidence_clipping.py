"""A cap on the served confidence, a baseline of the AugMixCloak paper."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
from scipy.special import log_softmax

from fedaudit.federation.defense import Defense, Host, Query, Setup
from fedaudit.support.arrays import Floats
from fedaudit.support.errors import Fault


class ConfidenceClipping(Defense):
    """An answer above the cap keeps its class, and the other classes share the rest equally.

    Our reading. Sharing out only the excess could be undone: the least likely class would show
    how much was added to each, and so the confidence before the cap.
    """

    name: ClassVar[str] = "confidence-clipping"

    max_confidence: Annotated[float, Field(gt=0, lt=1)] = 0.8
    """The highest probability that is served."""

    def faults(self, setup: Setup) -> list[Fault]:
        if faults := setup.model.task.class_faults("", self.name, "Use a defence such as dp-sgd"):
            return faults
        classes = setup.model.num_classes
        if self.max_confidence * classes > 1:
            return []
        cause = f"with {classes} classes, the predicted one cannot lead at {self.max_confidence:g}"
        return [Fault("max_confidence", cause, f"Raise it above {1 / classes:.3g}")]

    def at_query(self, query: Query, host: Host) -> Query:
        return lambda features: self._clipped(query(features))

    def _clipped(self, logits: Floats) -> Floats:
        answers: Floats = log_softmax(logits, axis=1)
        cap = np.log(self.max_confidence)
        capped = np.flatnonzero(answers.max(axis=1) > cap)
        predicted = answers[capped].argmax(axis=1)
        answers[capped] = np.log((1 - self.max_confidence) / (answers.shape[1] - 1))
        answers[capped, predicted] = cap
        return answers
