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
    """An attack on an update, which with `needs = "updates"` is the holder's own.

    Otherwise it reads what a participant gets: the global step, less its own part in it.
    """

    needs: ClassVar[Access] = "updates"

    def observer_in(self, protocol: FederationProtocol) -> Observer | None:
        """Return the observer of this form, unless a participant can run the stronger one."""
        is_shared = protocol.has_server and protocol.credited("server") == "participant"
        is_redundant = is_shared and (self.needs == "updates") == protocol.shows_sums_only
        if is_redundant or (self.needs != "updates" and not protocol.has_server):
            return None
        return super().observer_in(protocol)

    def reads_holder(self, protocol: FederationProtocol) -> bool:
        return self.needs == "updates"

    @property
    def signal_set(self) -> str:
        return f"{self.name} {self.needs}"

    def trained(self, view: RoundView) -> Tensor | None:
        """Return what the round's starting model became, as far as the observer can tell."""
        return view.seen.sent.get(view.holder) if self.needs == "updates" else view.seen.peers


class LayerReading(UpdateReading):
    """An attack on one kind of layer, which does not apply to a model without any."""

    lacking: ClassVar[str]
    """Why it does not apply to a model in which `layers` finds nothing."""

    @abstractmethod
    def layers(self, model: ModelFactory) -> Sequence[Layer]:
        """Return the layers that it reads, from among `layers_of`."""

    def why_unfit(self, model: ModelFactory) -> str | None:
        return None if layers_of(model) and self.layers(model) else self.lacking
