"""The JSON documents of a recording, as docs/formats.md describes them.

Each version only adds keys, and their defaults are what earlier ones meant, so all read alike.
"""

from collections.abc import Sequence
from typing import Annotated, Final, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from fedaudit.data.naming import plural
from fedaudit.federation.guarantee import Guarantee
from fedaudit.support.errors import InputError
from fedaudit.support.settings import Count, NonNegative, Positive

FORMAT: Final = "fedaudit-recording"
VERSION: Final = 3
MANIFEST = "recording.json"
LONGEST_NAME = 120

Index = Annotated[int, Field(ge=0, lt=2**53)]
Weight = Index | Annotated[float, Field(ge=0, lt=2**53)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Source = Literal["flower", "nvflare", "simulation", "other"]
Form = Literal["model", "difference", "negated-difference"]
"""What an update holds: the trained model, that less the received one, or the reverse."""
ExtraKind = Literal["numbers", "text", "array", "error", "weight", "unseen"]


def tidy_name(name: object) -> str:
    """Return a site's name as it is recorded. It comes from a client, so it can be anything."""
    text = "".join(letter if letter.isprintable() else "?" for letter in str(name).strip())
    return text[:LONGEST_NAME].strip() or "?"


def distinct_names(names: Sequence[str]) -> list[str]:
    """Return sites' names as they are recorded, and refuse two that are then alike."""
    tidy = [tidy_name(name) for name in names]
    if len(set(tidy)) < len(tidy):
        raise InputError.at("sites", "two sites have one name", "Give each a name of its own")
    return tidy


SiteName = Annotated[str, AfterValidator(tidy_name)]


class Document(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


class File(Document):
    """A file of the recording. It is named by its checksum, and so never by a client's text."""

    sha256: Digest
    bytes: Index


class Claim(Document):
    """What the server says that it does to the updates."""

    mechanism: str
    clip_norm: Positive | None = None
    """Null where it changes from round to round. Each round's notes then hold it."""
    clipped_by: Literal["server", "clients"] = "server"
    sigma: NonNegative | None = None
    """The noise on each coordinate of the aggregate. Null likewise."""
    largest_weight: Positive | None = None
    """The most that one update counts in the aggregate. Null means its share of the records."""
    releases_mean: bool = True
    """Whether the noised mean is the next model, with no median and no server optimiser."""
    guarantee: Guarantee | None = None
    """For all rounds so far."""


class UpdateEntry(Document):
    site: Index
    """A position in the manifest's `sites`."""
    count: Weight
    """Its weight in the mean, which is usually its number of records."""
    model: File | None
    """Null if only global models are kept, or if the reply held no usable model."""
    form: Form | None = None
    """Null if the writer was not told. The reader then infers it."""
    further_arrays: Index = 0
    """How many arrays the site sent beside the model's. They are not kept."""
    filters: tuple[SiteName, ...] = ()
    """The filters that it passed through at the site, where the framework names them."""


class RoundEntry(Document):
    number: Count
    before: File
    after: File
    after_seen: bool = True
    """False if the round's result never reached the recorder. `after` then repeats `before`."""
    updates: tuple[UpdateEntry, ...]
    total_count: Weight | None
    """The weights of all who sent a model, whom a share does not list. A site cannot see it."""
    failed: Index = 0
    """The clients that were asked to train and sent an error, or nothing."""
    notes: dict[str, float] = {}
    unlearning: Index | None = None
    """The site whose request to forget was carried out in this round."""
    is_mean: bool | None = None
    """In a share: whether `after` is the updates' mean by counts, and so gives the others' mean."""
    summed_sites: Index | None = None
    """Behind secure aggregation, the sites in the sum. A site knows the fewest that it allows."""


class Extra(Document):
    """A value that one sender sent beside the model, added up over the messages of one task."""

    sender: SiteName | None
    """Null for the server."""
    task: str
    name: str
    kind: ExtraKind
    messages: Count = 1
    largest: Index
    """The most numbers that it held in one message. Eight bytes of text count as one."""
    bytes: Index
    """In all the messages together."""

    def __str__(self) -> str:
        size = plural(self.largest, "number")
        if self.kind in ("text", "error"):
            size = f"{plural(self.bytes, 'byte')} of text"
        return f"{self.name} ({self.task}, {'size unknown' if self.kind == 'unseen' else size})"


class PassedModel(Document):
    """A site's model that it sent outside a round, or that the server passed on to other sites."""

    site: SiteName
    task: str
    round: Index
    """The number of rounds before it."""
    model: File | None
    """Null if no site's model is kept."""
    to_sites: bool = False


class Release(Document):
    round: Index
    model: File


class Manifest(Document):
    run: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    """Drawn at random by a server. Sites that record themselves derive it from the run's id."""
    source: Source
    recorded_by: Literal["server", "site"] = "server"
    secure_aggregation: bool = False
    """Whether every round's updates reached the server masked, so that it saw only their sum."""
    counts_records: bool = True
    """False where weights are known to be something else, such as NVFlare's numbers of steps."""
    every: Count
    global_only: bool
    sites: tuple[SiteName, ...] = ()
    unnamed_sites: Index = 0
    """Further sites, whose names a share withholds."""
    share_of: Index | None = None
    """The only site whose updates it holds, in a share or in a site's own recording."""
    claim: Claim | None = None
    rounds_planned: Index | None = None
    """Only a site's own recording needs it, to know the last model."""
    rounds_run: Index = 0
    finished: bool = False
    initial: Release | None = None
    latest: Release | None = None
    """The newest global model, which is kept even if its round is not."""
    rounds: tuple[File, ...] = ()
    extras: tuple[Extra, ...] | None = None
    """Null where it is not known, as before version 3."""
    passed_models: tuple[PassedModel, ...] = ()
    lost_messages: Index = 0
    """The messages, or whole rounds of them, that the recorder failed to write."""
    restarts: tuple[Count, ...] = ()
    """The rounds with which a restarted server went on."""
    earlier_rounds: Index = 0
    """The rounds of the server's other attempts, recorded beside this. An ε must count them."""

    @model_validator(mode="after")
    def _sites_agree(self) -> Self:
        if len(set(self.sites)) < len(self.sites):
            raise ValueError("two sites have one name")
        if self.share_of is not None and self.share_of >= len(self.sites):
            raise ValueError("share_of is not among the sites")
        return self
