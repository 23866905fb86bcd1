"""The worker's end of the pipes: it runs the jobs that it is sent, and ends with its runner."""

import os
import pickle
import queue
import sys
import threading
import traceback
from dataclasses import dataclass
from typing import BinaryIO

from fedaudit.audit.running.execute import execute_on_shelf
from fedaudit.audit.running.outputs import Shelf
from fedaudit.audit.running.parcel import Bulk, Parcel


@dataclass(frozen=True)
class Order:
    parcel: Parcel
    bulk: dict[int, Bulk]
    """Only what this worker has not been sent before."""
    shelf: Shelf
    device: str


def serve(orders: BinaryIO, replies: BinaryIO) -> None:
    """Reply to each order with None, or with the exception that it raised."""
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(orders, inbox), daemon=True).start()
    bulk: dict[int, Bulk] = {}
    while True:
        reply = None
        try:
            order: Order = pickle.loads(inbox.get())
            bulk.update(order.bulk)
            execute_on_shelf(order.parcel.unpack(bulk), order.shelf, order.device)
        except Exception as error:
            reply = portable(error)
        sys.stdout.flush()
        pickle.dump(reply, replies)
        replies.flush()


def portable(error: Exception) -> Exception:
    """The error with its traceback as a note, as a type that the runner can rebuild."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"In a worker:\n{trace}")
    return copy


def _listen(orders: BinaryIO, inbox: queue.SimpleQueue[bytes]) -> None:
    try:
        while True:
            inbox.put(pickle.load(orders))
    finally:
        os._exit(0)  # The pipe closes when the runner ends, however it ends.
