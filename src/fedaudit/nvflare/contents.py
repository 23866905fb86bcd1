"""Reading a `Shareable`: its model, its weight and everything else."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, Self

import numpy as np
from nvflare.apis.analytix import TrackConst
from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.fl_constant import (
    EventScope,
    FedEventHeader,
    FLContextKey,
    ReservedKey,
    ReturnCode,
    ServerCommandKey,
)
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import ReservedHeaderKey, Shareable
from nvflare.app_common.app_constant import AppConstants
from torch import Tensor

from fedaudit.federation.recording.extras import FEW_NUMBERS, WEIGHT, Size
from fedaudit.federation.recording.folder import Arrays
from fedaudit.federation.recording.format import Form
from fedaudit.federation.recording.updates import Update
from fedaudit.support.arrays import Array

NEVER_TRAINING = (AppConstants.TASK_VALIDATION, AppConstants.TASK_SUBMIT_MODEL)
TRACKING = "tracking"
"""The task under which a site's events are counted, such as figures for TensorBoard."""
_MODEL_KINDS = (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF)
_ERRORS = (ReservedHeaderKey.ERROR, ReservedKey.EXCEPTIONS)
_SMALL_LABELS = frozenset(
    {
        MetaKey.CURRENT_ROUND,
        MetaKey.FILTER_HISTORY,
        MetaKey.JOB_ID,
        MetaKey.PROCESSED_ALGORITHM,
        MetaKey.SITE_NAME,
        MetaKey.START_ROUND,
        MetaKey.SUBMIT_MODEL_NAME,
        MetaKey.TOTAL_ROUNDS,
        MetaKey.VALIDATE_TYPE,
        AppConstants.NUM_ROUNDS,
        AppConstants.MODEL_OWNER,
        AppConstants.VALIDATE_TYPE,
        TrackConst.DATA_TYPE_KEY,
        TrackConst.GLOBAL_STEP_KEY,
        TrackConst.TRACKER_KEY,
    }
)
"""What NVFlare itself writes into a message. Anything larger under such a name is counted."""
_PLUMBING = frozenset(
    {
        AppConstants.METRICS_AGGREGATION_INFO,
        MetaKey.PROCESSED_KEYS,
        ServerCommandKey.FL_CLIENT,
        *(
            name
            for keys in (ReservedHeaderKey, ReservedKey, FedEventHeader)
            for constant, name in vars(keys).items()
            if constant.isupper()
        ),
    }
) - set(_ERRORS)


@dataclass(frozen=True, eq=False)
class Contents:
    model: Arrays = field(default_factory=dict)
    """A copy, since filters, aggregators and server optimisers work in place."""
    is_difference: bool = False
    steps: float | None = None
    """The weight that a site asks for."""
    others: Mapping[str, Size] = field(default_factory=dict)
    has_failed: bool = False
    filters: tuple[str, ...] = ()

    @property
    def has_arrays(self) -> bool:
        """Whether it is a result that holds a model, or arrays in place of one."""
        has_others = any(size.kind == "array" for size in self.others.values())
        return not self.has_failed and (bool(self.model) or has_others)

    def as_update(self, site: str) -> Update:
        form: Form | None = "difference" if self.is_difference else None
        return Update(
            site, self.model, self.steps or 1, form=form, extras=self.others, filters=self.filters
        )

    @classmethod
    def of(cls, shareable: Any, properties: Mapping[str, Any] | None = None) -> Self:
        """Read a message, and any public `properties` that are yet to be added to it."""
        headers = dict(shareable.get(ReservedHeaderKey.HEADERS) or {})
        headers |= headers.get(ReservedHeaderKey.PEER_PROPS) or {}
        headers |= properties or {}
        try:
            dxo = from_shareable(shareable)
            loose = {key: value for key, value in shareable.items() if key != "DXO"}
        except ValueError:
            dxo, loose = DXO(DataKind.APP_DEFINED, {}), dict(shareable)
        has_failed = shareable.get_return_code(ReturnCode.OK) not in (
            ReturnCode.OK,
            ReturnCode.EARLY_TERMINATION,
        )
        data = _data_of(dxo)
        model = copied(data) if dxo.data_kind in _MODEL_KINDS and not has_failed else {}
        meta, steps = dict(dxo.meta), dxo.get_meta_prop(MetaKey.NUM_STEPS_CURRENT_ROUND)
        if isinstance(steps, int | float | np.number):
            del meta[MetaKey.NUM_STEPS_CURRENT_ROUND]
        else:
            steps = None
        metrics = meta.pop(MetaKey.INITIAL_METRICS, None)
        others = _measured(
            metrics if isinstance(metrics, Mapping) else {MetaKey.INITIAL_METRICS: metrics},
            {name: value for name, value in data.items() if name not in model},
            meta,
            loose,
            headers,
        )
        if steps is not None and not model:
            others.setdefault(MetaKey.NUM_STEPS_CURRENT_ROUND, WEIGHT)
        is_difference, history = dxo.data_kind == DataKind.WEIGHT_DIFF, dxo.get_filter_history()
        filters = () if MetaKey.FILTER_HISTORY in others else tuple(map(str, history or ()))
        return cls(model, is_difference, steps, others, has_failed, filters)


def task_name(name: str) -> str:
    """Return the name under which a recording lists one of NVFlare's tasks."""
    return "evaluate" if name == AppConstants.TASK_VALIDATION else name


def crosses_the_network(fl_ctx: FLContext, direction: Literal["in", "out"]) -> bool:
    """Return whether the event that is under way came from a peer, or goes to one."""
    if fl_ctx.get_prop(FLContextKey.EVENT_SCOPE) != EventScope.FEDERATION:
        return False
    event = fl_ctx.get_prop(FLContextKey.EVENT_DATA)
    return isinstance(event, Shareable) and (
        event.get_header(FedEventHeader.DIRECTION, "out") == direction
    )


def _data_of(dxo: DXO) -> Mapping[str, Any]:
    if dxo.data_kind == DataKind.ANALYTIC and TrackConst.TRACK_KEY in dxo.data:
        # A logged figure, as for TensorBoard, goes by its tag.
        rest = dict(dxo.data)
        tag, value = rest.pop(TrackConst.TRACK_KEY), rest.pop(TrackConst.TRACK_VALUE, None)
        rest |= rest.pop(TrackConst.KWARGS_KEY, {})
        return rest | (dict(value) if isinstance(value, Mapping) else {tag: value})
    return dxo.data if isinstance(dxo.data, Mapping) else {"data": dxo.data}


def _measured(*parts: Mapping[str, Any]) -> dict[str, Size]:
    sizes: dict[str, Size] = {}
    for name, value in (item for part in parts for item in part.items()):
        if name in _PLUMBING:
            continue
        size = Size.of_error(str(value)) if name in _ERRORS else Size.of(_plain(value))
        if name in _SMALL_LABELS and size.numbers <= FEW_NUMBERS:
            continue
        name = "error" if name in _ERRORS else name
        sizes[name] = Size.of([sizes[name], size]) if name in sizes else size
    return sizes


def _plain(value: Any) -> Any:
    """Return a value as plain data. Arrays that NVFlare has moved to the disk are read back."""
    if isinstance(value, DXO):
        return [_plain(value.data), _plain(value.meta)]
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, Enum):
        return value.value
    return value.materialize() if hasattr(value, "materialize") else value


def copied(model: Mapping[str, Any]) -> dict[str, Tensor | Array]:
    """Return a copy of a model's arrays. Averaging makes its counters NumPy scalars."""
    arrays = {name: _plain(value) for name, value in model.items()}
    return {
        name: array.detach().to("cpu", copy=True) if isinstance(array, Tensor) else np.array(array)
        for name, array in arrays.items()
        if isinstance(array, Tensor)
        or (isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "biuf")
    }


def is_plain(arrays: Arrays, model: Arrays) -> bool:
    """Return whether these are a model's weights as real numbers, and so not quantised."""

    def is_real(array: Tensor | Array) -> bool:
        return "float" in str(array.dtype)

    weights = [
        name for name in arrays if name in model and model[name].ndim and is_real(model[name])
    ]
    return bool(weights) and all(
        is_real(arrays[name]) and tuple(arrays[name].shape) == tuple(model[name].shape)
        for name in weights
    )
