"""The kinds of source, and the `[site]` table that describes a real run's site."""

from typing import Annotated, Literal

from pydantic import Field

from fedaudit.support.settings import Code, Settings

SourceKind = Literal["simulation", "recording", "model"]
SOURCE_NAMES: dict[SourceKind, str] = {
    "simulation": "a simulation",
    "recording": "a recording",
    "model": "a finished model",
}
MIN_CELL = 11
"""By default, a report names no class or site for which it has fewer people than this."""


class SiteSettings(Settings):
    """The site that is audited, and what its result may hold."""

    name: str | None = None
    """Its name in the recording. A share knows it already."""
    classes: Annotated[list[str | Code], Field(min_length=2)] | None = None
    """The label of each of the model's outputs, in order. By default, the site's, sorted."""
    min_cell: Annotated[int, Field(ge=2)] = MIN_CELL
    """The result holds no figure for fewer members, or fewer non-members, than this."""
    share_ranking: bool = False
    """Whether the result holds ULIA's ranking, which may name what was asked to be forgotten."""
    counts_records: bool = True
    """Whether the weight that the site sent with its updates is its number of records."""
    ledger: str | None = None
    """The ledger of the site's private trainer, by which the audit verifies its guarantee."""
    released_metrics: list[str] = []
    """The metrics that the site sends on purpose, outside its guarantee."""
