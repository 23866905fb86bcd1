"""When it means little that the attacks rebuilt nothing."""

from fedaudit.federation.guarantee import Observer
from fedaudit.federation.training import LocalTraining

_REMEDY = "Use a defence with a proof, such as dp-sgd"


def why_silence_is_weak(
    observer: Observer, training: LocalTraining, rebuilds_two: bool
) -> str | None:
    """Return why this observer cannot pass by measurement, or None if it can.

    Args:
        observer: The outsider attacks the released model, and the others attack updates.
        training: The clients' training, before any defence.
        rebuilds_two: Whether one of the observer's attacks rebuilds one of two records that went
            through this training.
    """
    if not rebuilds_two:
        target = "a model that was trained" if observer == "outsider" else "an update"
        return (
            f"No attack rebuilds a record from {target} on just two, with no defence, so their "
            f"silence says nothing here. {_REMEDY}."
        )
    if observer == "outsider" or (training.optimizer == "sgd" and not training.runs_own_loop):
        return None
    how = "by your own loop" if training.runs_own_loop else f"with {training.optimizer}"
    return (
        f"The clients train {how}, so an update need not be a sum of gradients. The attacks read "
        f"only part of such an update, and a better one may rebuild more. {_REMEDY}, or train by "
        "plain SGD."
    )
