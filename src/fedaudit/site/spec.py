"""A site's spec: an ordinary one, with a `[site]` table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field

from fedaudit.audit.loading import load_spec_asking
from fedaudit.audit.spec import Spec, spec_model
from fedaudit.data.toml_file import read_toml
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.questions.reconstruction.question import ReconstructionSettings
from fedaudit.support.documents import validated
from fedaudit.support.errors import Fault, raise_faults
from fedaudit.support.settings import Code, Settings


class SiteSettings(Settings):
    """The site that is audited, and what its result may hold."""

    name: str | None = None
    """Its name in the recording. A share knows it already."""
    classes: Annotated[list[str | Code], Field(min_length=2)] | None = None
    """The label of each of the model's outputs, in order. By default, the site's, sorted."""
    min_cell: Annotated[int, Field(ge=2)] = 11
    """The result holds no figure for fewer members, or fewer non-members, than this."""
    share_ranking: bool = False
    """Whether the result holds ULIA's ranking, which may name what was asked to be forgotten."""
    counts_records: bool = True
    """Whether the weight that the site sent with its updates is its number of records."""
    ledger: str | None = None
    """The ledger of the site's private trainer, by which the audit verifies its guarantee."""
    released_metrics: list[str] = []
    """The metrics that the site sends on purpose, outside its guarantee."""


class SiteSpec(Spec):
    site: SiteSettings = SiteSettings()

    @property
    def attacking(self) -> MembershipSettings:
        """Membership is always asked at a site."""
        return self.table(MembershipSettings) or MembershipSettings()


def load_site_spec(path: Path, *, needs_training: bool = True) -> SiteSpec:
    """Without `needs_training`, a spec that describes no training gets no references."""
    document = read_toml(path)
    if "site" not in document:
        plain = load_spec_asking(path, "membership")
        document = {name: getattr(plain, name) for name in plain.model_fields_set}
    spec = validated(spec_model(SiteSpec), document).relative_to(path.parent)
    is_set = "reference_models" in spec.attacking.model_fields_set
    if not (needs_training or is_set or "federation" in spec.model_fields_set):
        unaided = spec.attacking.model_copy(update={"reference_models": 0})
        spec = spec.model_copy(update={"membership": unaided})
    raise_faults(_faults(spec))
    return spec


def _limits_rebuilding(spec: SiteSpec) -> bool:
    return bool(
        spec.table(ReconstructionSettings) and spec.policy and spec.policy.limits("reconstruction")
    )


def _faults(spec: SiteSpec) -> Iterator[Fault]:
    if spec.policy and not spec.policy.limits("membership") and not _limits_rebuilding(spec):
        yield Fault("policy", "it sets no limit on membership", "Set max_auc, or remove it")
    if spec.attacking.reference_models and "federation" not in spec.model_fields_set:
        yield Fault(
            "federation",
            "it is missing, and reference models have to train as the site did",
            "Give local_epochs, batch_size, optimizer and learning_rate, or set "
            "membership.reference_models = 0",
        )
