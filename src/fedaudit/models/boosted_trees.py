"""The boosters of XGBoost and LightGBM, as objects or in those libraries' own files."""

import importlib
import json
import re
import sys
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError, missing_extra
from fedaudit.support.files import MAX_MODEL_BYTES, read_limited

_XGBOOST_FILE = re.compile(rb'\{\s*("|L\0{7}.)(learner|version|Config|Model)', re.DOTALL)
_LIGHTGBM_FILE = re.compile(rb"(\xef\xbb\xbf)?tree\r?\nversion=")
_NOT_FOR_REFITTING = re.compile(r"early_stop|num_iter|num_threads|device|gpu|machine|data$|valid")


class BoostedTrees(ABC):
    """A booster with the methods and the attributes of an estimator."""

    n_features_in_: int
    feature_names_in_: list[str] | None
    has_probabilities: bool
    refitting_note = ""

    def __init__(self, booster: Any) -> None:
        self.booster = booster

    @abstractmethod
    def predict(self, inputs: Any) -> Array:
        """Return probabilities, or else predictions, with a row for each record."""

    @abstractmethod
    def refitted(self, inputs: Any, targets: Array, seed: int) -> Self:
        """Return a new booster with the same settings, trained on these records."""


class XGBoostTrees(BoostedTrees):
    refitting_note = (
        "An XGBoost booster does not keep its settings. The references take their depth, learning "
        "rate and smallest leaf from its trees. To give them all the settings, audit the "
        "XGBClassifier or XGBRegressor."
    )

    def __init__(self, booster: Any) -> None:
        super().__init__(booster)
        self.n_features_in_, self.feature_names_in_ = booster.num_features(), booster.feature_names
        self._objective = json.loads(booster.save_config())["learner"]["objective"]["name"]
        self.has_probabilities = self._objective.startswith(("binary:logi", "multi:"))
        best = booster.attr("best_iteration")
        self._rounds = booster.num_boosted_rounds() if best is None else int(best) + 1

    def predict(self, inputs: Any) -> Array:
        from scipy.special import expit, softmax

        given = {"output_margin": self.has_probabilities, "iteration_range": (0, self._rounds)}
        outputs = self.booster.predict(self._matrix(inputs), **given).astype(np.float64)
        if self.has_probabilities:
            outputs = softmax(outputs, axis=1) if "multi" in self._objective else expit(outputs)
        return np.asarray(outputs)

    def refitted(self, inputs: Any, targets: Array, seed: int) -> Self:
        settings = self.settings() | {"seed": seed, "verbosity": 0}
        train = _library("xgboost").train
        return type(self)(train(settings, self._matrix(inputs, targets), self._rounds))

    def settings(self) -> dict[str, Any]:
        """Return the settings of training that the booster's trees show."""
        learner = json.loads(self.booster.save_raw("json"))["learner"]
        settings: dict[str, Any] = {"objective": self._objective}
        for part in learner["objective"].values():
            settings |= part if isinstance(part, dict) else {}
        booster = learner["gradient_booster"]
        model = booster.get("gbtree", booster)["model"]
        if "trees" not in model:
            return settings | {"booster": "gblinear"}
        settings["num_parallel_tree"] = model["gbtree_model_param"]["num_parallel_tree"]
        depths, hessians, rates = [1], list[float](), list[float]()
        for tree in model["trees"]:
            depths.append(_depth(tree))
            hessians += tree["sum_hessian"][1:]
            rates += _learning_rates(tree)
        settings |= {"max_depth": max(depths), "min_child_weight": min(hessians, default=1)}
        eta = float(np.median(rates)) * int(settings["num_parallel_tree"]) if rates else 0.3
        return settings | {"eta": eta}

    def _matrix(self, inputs: Any, targets: Array | None = None) -> Any:
        types = {"feature_types": self.booster.feature_types, "enable_categorical": True}
        return _library("xgboost").DMatrix(
            inputs, targets, feature_names=self.feature_names_in_, **types
        )


def _depth(tree: dict[str, Any]) -> int:
    level, depth = [0], 0
    while level := [
        child
        for node in level
        for child in (tree["left_children"][node], tree["right_children"][node])
        if child > 0
    ]:
        depth += 1
    return depth


def _learning_rates(tree: dict[str, Any]) -> list[float]:
    """Return the rate that each pair of leaves shows: theirs are scaled by it, their parent's not.

    A node's weight is −G / (H + λ), and the children's gradients G add up to their parent's.
    """
    left, hessians = tree["left_children"], np.array(tree["sum_hessian"]) + 1
    leaves = np.array(tree["split_conditions"]) * hessians
    return [
        float((leaves[one] + leaves[other]) / (tree["base_weights"][node] * hessians[node]))
        for node, (one, other) in enumerate(zip(left, tree["right_children"], strict=True))
        if one > 0 and left[one] < 0 and left[other] < 0 and abs(tree["base_weights"][node]) > 1e-3
    ]


class LightGBMTrees(BoostedTrees):
    def __init__(self, booster: Any) -> None:
        super().__init__(booster)
        names, self.n_features_in_ = booster.feature_name(), booster.num_feature()
        self.feature_names_in_ = None if names[0] == "Column_0" else names
        objective = booster.dump_model(num_iteration=1).get("objective", "")
        self.has_probabilities = objective.startswith(("binary", "multiclass", "cross_entropy"))

    def predict(self, inputs: Any) -> Array:
        return np.asarray(self.booster.predict(inputs))

    def refitted(self, inputs: Any, targets: Array, seed: int) -> Self:
        library, booster = _library("lightgbm"), self.booster
        settings = {
            k: v
            for k, v in booster.params.items()
            if not _NOT_FOR_REFITTING.search(k) or "min_" in k
        }
        codes = settings.pop("categorical_feature", settings.pop("categorical_column", None))
        records = library.Dataset(inputs, targets, categorical_feature=codes or "auto")
        rounds = max(booster.best_iteration, 0) or booster.current_iteration()
        return type(self)(
            library.train(settings | {"seed": seed, "verbosity": -1}, records, rounds)
        )


def as_estimator(model: Any) -> Any:
    """Return a booster of either library as `BoostedTrees`, and any other model as it is."""
    for name, kind in (("xgboost", XGBoostTrees), ("lightgbm", LightGBMTrees)):
        if name in sys.modules and isinstance(model, sys.modules[name].Booster):
            return kind(model)
    return model


def read_trees(path: Path) -> BoostedTrees | None:
    """Return the booster in a file of XGBoost's or LightGBM's, or None for any other path."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(64)
    is_xgboost = _XGBOOST_FILE.match(start.removeprefix(b"\xef\xbb\xbf"))
    if not (is_xgboost or _LIGHTGBM_FILE.match(start)):
        return None
    library = _library("xgboost" if is_xgboost else "lightgbm")
    content = read_limited(path, MAX_MODEL_BYTES).removeprefix(b"\xef\xbb\xbf")
    try:
        if is_xgboost:
            is_text = is_xgboost[1] == b'"'
            content = json.dumps(json.loads(content)).encode() if is_text else content
            return XGBoostTrees(library.Booster(model_file=bytearray(content)))
        # LightGBM's parser ends the process on a file that is cut short.
        if b"end of parameters" in content:
            return LightGBMTrees(library.Booster(model_str=content.decode().replace("\r\n", "\n")))
    except Exception:  # Each library has errors of its own.
        pass
    raise InputError.at(path, "it is not a whole model", "Save it again with save_model")


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise missing_extra("model", f"A model of {name}", "trees") from None
