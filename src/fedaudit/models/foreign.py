"""What a PyTorch module that stands for another library's model has to offer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset


class ForeignModule(nn.Module, ABC):
    """Computes what the library's model does, on PyTorch's layers, which the attacks can read."""

    array_names: Sequence[str] = ()
    """What the library's federated apps call its arrays, if they do not just number them."""

    @abstractmethod
    def state_from(self, arrays: Sequence[Tensor]) -> dict[str, Tensor] | None:
        """Return the library's list of arrays as a state dict, or None if it has another length."""

    @abstractmethod
    def native(self) -> Any:
        """Return a new model of the library, with this module's weights."""

    @abstractmethod
    def arrays_of(self, native: Any) -> Sequence[Any] | None:
        """Return the list of arrays of a model of the library, or None for any other object."""

    def native_inputs(self, inputs: Tensor) -> Tensor:
        """Return a batch of a record's first input as the library's model takes it."""
        return inputs

    @property
    def can_fit(self) -> bool:
        """Whether the library's model knows how it is trained."""
        return True

    @abstractmethod
    def fit(self, native: Any, dataset: Dataset[Any], epochs: int, batch_size: int) -> None:
        """Train a model from `native` by its own `fit`, on items of an input and a target."""
