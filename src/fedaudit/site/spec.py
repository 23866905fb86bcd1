"""A site's spec: an ordinary one, with a `[site]` table."""

from collections.abc import Iterator

from fedaudit.audit.loading import load_spec_asking
from fedaudit.audit.questions import idle_limits
from fedaudit.audit.spec import Spec, spec_model
from fedaudit.audit.spec_document import SpecSource, read_document
from fedaudit.questions.arm import questions_of
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.sources.settings import SiteSettings
from fedaudit.support.documents import validated
from fedaudit.support.errors import Fault, raise_faults


class SiteSpec(Spec):
    site: SiteSettings = SiteSettings()

    @property
    def attacking(self) -> MembershipSettings:
        """The settings of membership, which is always asked of a real run."""
        return self.table(MembershipSettings) or MembershipSettings()


def load_site_spec(
    source: SpecSource, *, needs_training: bool = True, trains_itself: bool = False
) -> SiteSpec:
    """Read the spec of a real run, from a file or a dict.

    Without `needs_training` it may lack [federation], and then gets no references, unless the
    model `trains_itself`.
    """
    document, base = read_document(source)
    if "site" not in document:
        plain = load_spec_asking(source, "membership")
        document = {name: getattr(plain, name) for name in plain.model_fields_set}
    if trains_itself:
        document.setdefault("federation", {})
    spec = validated(spec_model(SiteSpec), document).relative_to(base)
    attacking = spec.attacking
    is_set = "reference_models" in attacking.model_fields_set
    if not (needs_training or is_set or "federation" in spec.model_fields_set):
        attacking = attacking.model_copy(update={"reference_models": 0})
    spec = spec.model_copy(update={"membership": attacking})
    raise_faults(_faults(spec))
    return spec


def _faults(spec: SiteSpec) -> Iterator[Fault]:
    asked = questions_of(spec)
    if spec.policy:
        # Whether unlearning is asked depends on the recording.
        yield from idle_limits(spec.policy, [*asked, "unlearning"])
        if not any(map(spec.policy.limits, asked)):
            yield Fault("policy", "it sets no limit on membership", "Set max_auc, or remove it")
    if spec.attacking.reference_models and "federation" not in spec.model_fields_set:
        yield Fault(
            "federation",
            "it is missing, and reference models have to train as the site did",
            "Give local_epochs, batch_size, optimizer and learning_rate, or set "
            "membership.reference_models = 0",
        )
