"""The `[task]` table of a spec."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from fedaudit.support.settings import Positive, Settings


def listed(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


_NUMBERS = BeforeValidator(listed, json_schema_input_type=float | list[float])


class Normalization(Settings):
    """Values become (x − mean) / std. Whole-number pixels have been scaled to [0, 1] before."""

    mean: Annotated[list[float], Field(min_length=1), _NUMBERS]
    """One number for all channels or columns, or one for each."""
    std: Annotated[list[Positive], Field(min_length=1), _NUMBERS]
    """One number for all channels or columns, or one for each."""


class TaskSettings(Settings):
    """What the model is trained to do."""

    name: str = "classification"
    """A built-in task, such as multi-label or regression, or file.py:Name for your own."""
    utility: str | None = None
    """The figure that ranks defences and says if a model is of use. Each task has a default."""
    normalize: bool | Normalization | None = None
    """Whether a regression predicts standardised targets, or by which mean and std.

    By default it does where a built-in model is trained from scratch.
    """
    secrets: Annotated[int, Field(ge=0, le=100)] = 4
    """For a simulated language model: how many made-up secrets are planted among the records."""
