"""What a user gives as a finished model: a file, a function in a file, or an object."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.models.boosted_trees import BoostedTrees, as_estimator, read_trees
from fedaudit.models.estimators import is_estimator
from fedaudit.models.keras_model import is_keras
from fedaudit.models.weights_file import SavedWeights, read_weights, weights_in
from fedaudit.support.errors import InputError
from fedaudit.support.randomness import seeded_globals
from fedaudit.support.settings import InMemory
from fedaudit.support.usercode import UserCode, is_code_reference

PLACE = "model"


@dataclass(frozen=True)
class FinishedNetwork:
    weights: SavedWeights
    architecture: InMemory | None = None
    """The network itself, if it was given as an object and not as weights alone."""


def read_finished(given: object) -> FinishedNetwork | UserCode:
    """Return a network's weights, or the code that holds a fitted estimator.

    No file is unpickled. A user's function is called once, and workers get a copy of its result.
    """
    if isinstance(given, str | os.PathLike):
        if not is_code_reference(text := os.fspath(given)):
            trees = read_trees(Path(text))
            return _held(trees) if trees else FinishedNetwork(read_weights(Path(text)))
        code = UserCode.read(text, Path(), PLACE)
    else:
        code = UserCode.read(InMemory(given), Path(), PLACE)
    model = _made(code)
    if isinstance(model, BoostedTrees) or is_estimator(model):
        return _held(model)
    if not (is_keras(model) or isinstance(model, nn.Module)):
        if not isinstance(model, Mapping | list | tuple):
            cause = f"it is a {type(model).__name__}, with no weights and no `predict`"
            raise InputError.at(PLACE, cause, "Give a fitted model, or a function that returns one")
        return FinishedNetwork(weights_in(_as_tensors(model), Path(code.name)))
    state = _as_tensors(model.get_weights()) if is_keras(model) else model.state_dict()
    return FinishedNetwork(weights_in(state, Path(code.name)), InMemory(model))


def file_of(given: object) -> list[Path]:
    """Return the file that a finished model is read from, if any, which no output may replace."""
    if not isinstance(given, str | os.PathLike):
        return []
    path = Path(given)
    return [path, path.with_name(name)] if (name := path.name.rpartition(":")[0]) else [path]


def _made(code: UserCode) -> Any:
    with seeded_globals(0):
        model = code.load()
        if callable(model) and not (isinstance(model, nn.Module) or is_estimator(model)):
            try:
                model = model()
            except (Exception, SystemExit) as error:
                raise code.blame(error, f"calling {code.name}()") from None
    return as_estimator(model)


def _held(estimator: Any) -> UserCode:
    return UserCode.read(InMemory(estimator, type(estimator).__name__), Path(), PLACE)


def _as_tensors(arrays: Any) -> dict[Any, Tensor]:
    parts = arrays.items() if isinstance(arrays, Mapping) else enumerate(arrays)
    return {n: torch.tensor(a) if isinstance(a, np.ndarray | np.generic) else a for n, a in parts}
