"""What a Flower message holds beside the model, under either interface."""

import re
from collections.abc import Collection, Mapping
from math import prod

from flwr.app import ArrayRecord, Error, RecordDict
from flwr.common.constant import ErrorCode
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS

from fedaudit.federation.recording.extras import Size
from fedaudit.flower.signing import SIGNATURE, SIGNATURE_RECORD

_USUAL_STATUSES = ("", "Success", "OK")
_UNIMPLEMENTED = re.compile(r"Client does not implement `\w+`")
_LEGACY_STATUS = re.compile(r"(fit|evaluate|getparameters|getproperties)res\.status")
_BUDGET_SPENT = re.compile(r"<class 'fedaudit\.[\w.]*BudgetSpent'>")
_SUPERLINKS_ERRORS = (
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
    ErrorCode.NODE_UNAVAILABLE,
)
_HEADER_BYTES = 128
_WIDEST_NUMBER = 8


def values_in(content: RecordDict, model_keys: Collection[str] = ()) -> dict[str, object]:
    """Return every value by name, but for the model, the signature and secure aggregation's own.

    Args:
        model_keys: The keys of the array records that hold the model.
    """
    values: dict[str, object] = {}
    for key, record in content.items():
        if key in (*model_keys, SIGNATURE_RECORD, RECORD_KEY_CONFIGS):
            continue
        named: Mapping[str, object] = record
        if isinstance(record, ArrayRecord):
            named = {key: _size_of_arrays(record)}
        elif _LEGACY_STATUS.fullmatch(key):
            named = status_text(str(record.get("message", "")))
        values |= {f"{key}.{name}" if name in values else name: named[name] for name in named}
    return values


def status_text(message: str) -> dict[str, object]:
    """Return the text of a legacy reply's status, unless it is one of Flower's own."""
    text = message.partition(SIGNATURE)[0]
    return {} if text in _USUAL_STATUSES or _UNIMPLEMENTED.fullmatch(text) else {"status": text}


def error_text(error: Error) -> dict[str, object]:
    """Return what an error discloses. A spent budget, or the SuperLink's own error, is nothing."""
    text = error.reason or ""
    if error.code in _SUPERLINKS_ERRORS or _BUDGET_SPENT.match(text):
        return {}
    return {"error": Size.of_error(text)}


def as_error(exception: BaseException) -> Error:
    """Return the error that a SuperNode sends for an exception of its app."""
    return Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, f"{type(exception)}:<'{exception}'>")


def _size_of_arrays(record: ArrayRecord) -> Size:
    # A legacy message gives no shapes, and an array of text holds more than its shape says.
    numbers = sum(
        max(prod(array.shape), (len(array.data) - _HEADER_BYTES) // _WIDEST_NUMBER)
        for array in record.values()
        if array.data
    )
    return Size("array", numbers, sum(len(array.data) for array in record.values()))
