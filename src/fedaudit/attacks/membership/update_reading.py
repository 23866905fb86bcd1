"""The base of the attacks that read an update's numbers, and ask the model nothing."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from fedaudit.attacks.attack import RoundAttack
from fedaudit.attacks.layer_inputs import Layer, layers_of
from fedaudit.attacks.views import RoundView
from fedaudit.federation.guarantee import Observer
from fedaudit.federation.view import Access, FederationProtocol
from fedaudit.models.factory import ModelFactory


class UpdateReading(RoundAttack):
    """With `needs = "updates"` it reads the holder's update.

    Otherwise it reads what a participant gets: the global step, less its own part in it.
    """

    needs: ClassVar[Access] = "updates"
    lacking: ClassVar[str]
    """Why it does not apply to a model in which `layers` finds nothing."""

    @abstractmethod
    def layers(self, model: ModelFactory) -> Sequence[Layer]:
        """Those of `layers_of` that it reads."""

    def why_unfit(self, model: ModelFactory) -> str | None:
        return None if layers_of(model) and self.layers(model) else self.lacking

    def observer_in(self, situation: FederationProtocol) -> Observer | None:
        """Where a participant can run both forms, only the stronger one is run."""
        is_shared = situation.has_server and situation.credited("server") == "participant"
        is_redundant = is_shared and (self.needs == "updates") == situation.shows_sums_only
        if is_redundant or (self.needs != "updates" and not situation.has_server):
            return None
        return super().observer_in(situation)

    def reads_holder(self, protocol: FederationProtocol) -> bool:
        return self.needs == "updates"

    @property
    def signal_set(self) -> str:
        return f"{self.name} {self.needs}"

    def trained(self, view: RoundView) -> Tensor | None:
        """The model that the round's starting model became, as far as the observer can tell."""
        return view.seen.sent.get(view.holder) if self.needs == "updates" else view.seen.peers
