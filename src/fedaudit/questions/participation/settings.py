"""The `[participation]` table."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from fedaudit.support.settings import MAX_REPETITIONS, Settings, Share

TrialCount = Annotated[int, Field(ge=2, le=MAX_REPETITIONS)]


class ParticipationSettings(Settings):
    """Can an observer tell that a client took part?"""

    target: int | str = "all"
    """The client asked about: an index from 0, a site's name, or `"all"` for each in turn."""
    attacker: int | str | None = None
    """The participant who asks. By default the largest of those nearest to the target."""
    trials: TrialCount = 100
    """Judged federations with the target, and as many without."""
    calibration_trials: TrialCount | None = None
    """Further pairs on which the attacks are fitted. By default half as many, and at least 20."""
    stand_in: bool | None = None
    """Whether another client takes the absent target's place. By default, if records are spare."""
    shadow_fraction: Share = 0.1
    """The share of the target's training records that the attacker holds."""
    extra_attacks: list[str] = []
    """Your own attacks, each as `file.py:name`."""

    @field_validator("target", "attacker", mode="before")
    @classmethod
    def _names_a_client(cls, value: Any) -> Any:
        if value is not None and type(value) not in (int, str):
            raise ValueError("it names no client. Give an index from 0, or a site's name")
        return value

    @property
    def calibration(self) -> int:
        return self.calibration_trials or max(self.trials // 2, 20)
