"""The commented spec that `fedaudit init` writes, sized to finish in minutes on two cores."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedaudit.data.dataset import Dataset
from fedaudit.data.settings import DataSettings
from fedaudit.data.survey import SourceSummary
from fedaudit.data.versions import columns_worth_hiding

_IMAGE_SIZE = 32
_LEAST_CNN_SIDE = 16
_MOST_CLIENTS = 4
_MOST_LOCAL_EPOCHS = 10
_SAMPLE = 500
_COMMENT_COLUMN = 30
_GAIN_LIMIT = 0.1
"""An ε of about 0.9 proves it, at which a model can still be useful."""


@dataclass(frozen=True)
class _Starter:
    model: dict[str, object]
    reference_models: int
    rounds: int
    """Few for a CNN, since the attacks run every record through several models in each."""
    passes: int
    """Records times epochs that one federation may cost."""
    batch_size: int = 32
    learning_rate: float = 0.002


_CNN = _Starter(
    {"name": "cnn", "channels": [16, 32], "hidden": [64]},
    reference_models=8,
    rounds=6,
    passes=150_000,
)
_MLP = _Starter({"name": "mlp", "hidden": [64]}, reference_models=16, rounds=10, passes=120_000)
_UNET = _Starter(
    {"name": "unet", "channels": [8, 16, 32]},
    reference_models=4,
    rounds=8,
    passes=15_000,
    batch_size=16,
)
_TEXT = _Starter(
    {"name": "hf:sentence-transformers/all-MiniLM-L6-v2", "lora": {"rank": 8}},
    reference_models=2,
    rounds=4,
    passes=2500,
    batch_size=8,
    learning_rate=0.005,
)
_LANGUAGE_MODEL = _Starter(
    {"name": "hf:distilbert/distilgpt2", "lora": {"rank": 8}},
    reference_models=0,
    rounds=2,
    passes=500,
    batch_size=8,
)
_MOST_TEXTS, _MOST_MODELLED_TEXTS, _TOKENS = 600, 200, 32
_MOST_RECORDS = 8000
_MOST_MASKS = 2000
_MOST_VOLUMES = 200
_VOLUME_SIZE = 16
_SLICES = 6

_FEWEST_HELD_OUT = 20
"""An attacker who rebuilds records is given some of these to compare its guesses with."""
_FEWEST_ASKED_ABOUT = 100

_MEANINGS = {
    "table": "the file with the records",
    "sheet": "the sheet with the records",
    "encoding": "how the file is saved",
    "date_order": "how dates are written",
    "missing": "cells that mean no value",
    "columns": "in place of a header",
    "label": "what the model predicts",
    "text": "what the model is given",
    "group": "records of one group are in or out together",
    "group_pattern": "finds the group in each image's path",
    "mask": "the column with the masks",
    "blank_labels": "what a blank label means",
    "uncertain_labels": "what -1 means",
    "site": "who holds each record",
    "id": "never a feature",
    "ignore": "not given to the model",
    "categorical": "read as categories",
    "standardize": "centre and scale the columns",
    "slices": "of each volume, for speed; remove it to train on whole volumes",
}


def starter_data(settings: DataSettings, survey: SourceSummary) -> DataSettings:
    """Return the settings, cut down so that a first audit of this source takes minutes."""
    values: dict[str, object] = {"standardize": True} if survey.is_raw_rows else {}
    records, most, side = survey.records, _MOST_RECORDS, _IMAGE_SIZE
    if survey.has_masks and survey.slices > 1:
        values["slices"] = slices = min(_SLICES, survey.slices)
        records, most = records * slices, _MOST_MASKS
    elif survey.has_masks:
        is_flat = len(survey.image_size or ()) < 3
        most, side = (_MOST_MASKS, side) if is_flat else (_MOST_VOLUMES, _VOLUME_SIZE)
    if settings.text:
        most, values["max_tokens"] = (
            _MOST_TEXTS if settings.label else _MOST_MODELLED_TEXTS,
            _TOKENS,
        )
    if records > most:
        values["limit"] = most
    if survey.image_size and max(survey.image_size) > side:
        values["image_size"] = side
    return settings.model_copy(update=values)


def starter_spec(
    task: str, data: DataSettings, guessed: Collection[str], survey: SourceSummary, dataset: Dataset
) -> str:
    """Return the text of the spec. `guessed` has the keys that the user did not choose."""
    starter = (
        _CNN if dataset.is_images and min(dataset.input_shape[1:]) >= _LEAST_CNN_SIDE else _MLP
    )
    others = '"vgg16", "resnet18", "resnet50", "timm:NAME", or your own "file.py:function"'
    if survey.has_masks:
        starter, others = (
            _UNET,
            'your own "file.py:function", such as one that returns a MONAI network',
        )
    if data.text:
        starter = _LANGUAGE_MODEL if task == "language-model" else _TEXT
        others = 'any "hf:NAME", or "hf:FOLDER" for a model on your disk. It needs the text extra'
    further = list(_further_questions(data, dataset))
    lines = [
        "# A first audit, small enough to finish in minutes. It speaks only of the federation that",
        "# is described here, so make the model and the training those that you will really use.",
        "# Paths are relative to this file. `fedaudit check` lists faults and estimates the time.",
        "",
        _line("seed", 0),
        "",
        "[task]",
        _line("name", task, "guessed" if "task" in guessed else ""),
        "",
        *_data_table(data, guessed, survey),
        "",
        "[model]",
        f"# Or {others}.",
        *(_line(key, value) for key, value in starter.model.items()),
        *_normalisation(dataset),
        "",
        *_federation_table(dataset, starter),
        "",
        "# Can an outsider, a participant or the server tell who was trained on?",
        "[membership]",
        _line("reference_models", starter.reference_models, "more make the attacks stronger"),
        "",
        *(line for table, _ in further for line in (*table, "")),
        "# Each defence is audited beside the undefended federation.",
        "# [[defenses]]",
        '# name = "central-dp"',
        "# clip_norm = 1.0",
        "# noise_multiplier = 1.0",
        "",
        "# The verdict. These limits are a starting point: agree on yours before you see results.",
        "[policy]",
        _line("max_auc", 0.6, "0.5 is guessing, and 1 is certainty"),
        _line("max_tpr_at_1pct_fpr", 0.05, "members found, at one false alarm in 100"),
        _line("max_auc_most_exposed", 0.8, "the AUC for the 2% who are most at risk"),
        *(limit for _, limit in further),
    ]
    return "\n".join(lines) + "\n"


def _further_questions(data: DataSettings, dataset: Dataset) -> Iterator[tuple[list[str], str]]:
    """Yield the table and the limit of each question beside membership that the data allows."""
    if len(dataset.test) >= _FEWEST_HELD_OUT:
        updates = _line("updates", 2, "the clients that are attacked in a round")
        yield (
            ["# Can they rebuild the records?", "[reconstruction]", updates],
            _line("max_rebuilt", _GAIN_LIMIT, "the share of records that may be rebuilt"),
        )
    has_enough = len(np.unique(dataset.units[dataset.train])) >= _FEWEST_ASKED_ABOUT
    is_modelled_text = data.text and not data.label
    if (
        has_enough
        and not is_modelled_text
        and (hidden := columns_worth_hiding(dataset, data, Path()))
    ):
        columns = _line("columns", hidden, "guessed; name those that are sensitive")
        yield (
            ["# Can they read a hidden column of a record that they know?", "[attribute]", columns],
            _line("max_attribute_gain", _GAIN_LIMIT, "the gain from being a member"),
        )


def _data_table(data: DataSettings, guessed: Collection[str], survey: SourceSummary) -> list[str]:
    lines = ["[data]", _line("source", data.source, survey.layout)]
    for key, meaning in _MEANINGS.items():
        if value := getattr(data, key):
            lines.append(_line(key, value, f"{meaning}; guessed" if key in guessed else meaning))
    if data.group == "":
        lines.append(_line("group", "", "each record is protected on its own"))
    elif not data.has_groups:
        lines.append(_line("# group", "patient", "set it if one person can have several records"))
    if data.limit:
        records = survey.records * data.records_per_file
        lines.append(_line("limit", data.limit, f"of {records:,}; remove it to use them all"))
    if not survey.has_test_split:
        lines.append(_line("test_fraction", data.test_fraction, "held out, and never trained on"))
    if data.text:
        lines.append(_line("max_tokens", data.max_tokens, "short, for speed; use your real length"))
    if data.image_size:
        lines.append(_line("image_size", data.image_size, "small, for speed; use your real size"))
    return lines


def _normalisation(dataset: Dataset) -> list[str]:
    """Scale pixels by the test records, which are never trained on, so that an ε still holds."""
    if not dataset.is_images:
        return []
    pixels = dataset.inputs(dataset.test[:: max(1, len(dataset.test) // _SAMPLE)])
    mean, std = (float(f"{figure:.2g}") for figure in (pixels.mean(), pixels.std() or 1))
    return [f"normalize = {{ mean = {mean}, std = {std} }}  # of the test images"]


def _federation_table(dataset: Dataset, starter: _Starter) -> list[str]:
    if dataset.sites is not None and len(dataset.site_names) > 1:
        sharing = [_line("partition", "site", "each real site is a client")]
    else:
        clients = min(_MOST_CLIENTS, len(np.unique(dataset.units[dataset.train])))
        sharing = [
            _line("clients", clients),
            _line("partition", "iid", 'or "dirichlet", "table", or "site" with data.site'),
        ]
    # A coin leaves out half of the training records.
    affordable = starter.passes / (starter.rounds * len(dataset.train) / 2)
    return [
        "[federation]",
        *sharing,
        _line("aggregator", "fedavg"),
        _line("rounds", starter.rounds),
        _line("local_epochs", min(max(round(affordable), 1), _MOST_LOCAL_EPOCHS), "more leak more"),
        _line("batch_size", starter.batch_size),
        _line("optimizer", "adam"),
        _line("learning_rate", starter.learning_rate),
    ]


def _line(key: str, value: object, comment: str = "") -> str:
    # JSON's strings, numbers and lists are TOML's, but for one control character.
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, dict):
        text = f"{{ {', '.join(_line(*pair) for pair in value.items())} }}"
    setting = f"{key} = {text}"
    return f"{setting:<{_COMMENT_COLUMN - 2}}  # {comment}" if comment else setting
