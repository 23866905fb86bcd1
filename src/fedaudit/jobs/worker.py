"""A worker on this machine. It reads a job's needs from the cache, and writes its output there."""

from dataclasses import dataclass

from fedaudit.jobs.child import Parent
from fedaudit.jobs.execute import execute_on_shelf, reporting_memory
from fedaudit.jobs.outputs import Shelf
from fedaudit.jobs.parcel import Bulk, Parcel


@dataclass(frozen=True)
class Order:
    parcel: Parcel
    bulk: dict[int, Bulk]
    """Only what this worker has not been sent before."""
    shelf: Shelf
    device: str


def serve(parent: Parent) -> None:
    bulk: dict[int, Bulk] = {}
    with reporting_memory():
        while True:
            order: Order = parent.receive()
            bulk.update(order.bulk)
            execute_on_shelf(order.parcel.unpack(bulk), order.shelf, order.device)
            parent.send(None)
