"""A job on a node of a Ray cluster, which shares no disk with the runner."""

from collections.abc import Sequence

from fedaudit.jobs.child import portable
from fedaudit.jobs.execute import execute, one_thread
from fedaudit.jobs.job import Output
from fedaudit.jobs.keys import code_digest
from fedaudit.jobs.parcel import Bulk, Parcel


def run_on_node(
    digest: str,
    device: str,
    packed: tuple[bytes, tuple[int, ...]],
    inputs: Sequence[Output],
    *bulk: Bulk,
) -> Output | Exception | str:
    """The job's output, what it raised, or why this node must not run it."""
    if digest != code_digest():
        return "has another version of fedaudit, PyTorch or NumPy, which could give other figures"
    try:
        parcel = Parcel(*packed)
        job = parcel.unpack(dict(zip(parcel.labels, bulk, strict=True)))
        # Ray's arrays are read-only, and a job's inputs are its own everywhere else.
        own = [{name: array.copy() for name, array in output.items()} for output in inputs]
        with one_thread():
            return dict(execute(job, own, device))
    except Exception as error:
        return portable(error)
