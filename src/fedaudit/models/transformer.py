"""A network from transformers, by its name on the hub or from a folder, with LoRA if asked for.

No code from a hub or a folder is ever run.
"""

import copy
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.data.naming import listing
from fedaudit.data.settings import DataSettings
from fedaudit.data.tables.text_column import Tokenizer
from fedaudit.models.lora import CONFIG_FILE, Adapters
from fedaudit.models.settings import HF_PREFIX, ModelSettings
from fedaudit.models.weights_file import bare_name
from fedaudit.models.weights_formats import read_json
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError, missing_extra

PLACE = "model.name"
PADDING = -1
"""Stands for "no token" in a stored record, whatever the model's own padding is."""
_HEAD_STD = 0.02
_MODEL_FILES = ("*.json", "*.safetensors", "*.bin", "*.txt", "*.model")
_NOT_ARCHITECTURE = re.compile(
    r"^_|drop|_token_id$|^(architectures|transformers_version|(torch_)?dtype|use_cache"
    r"|problem_type|id2label|label2id|num_labels|finetuning_task|task_specific_params)$"
)
"""The keys of a configuration that may differ between a base model and one tuned from it."""


@dataclass(frozen=True)
class Pretrained:
    """Where a model and its tokeniser come from, fixed to one version."""

    name: str
    version: str
    """The hub's commit, or a digest of the folder's files."""
    is_local: bool

    @classmethod
    def named(cls, name: str, base: Path) -> Self:
        """Find a model on the hub, or in a folder relative to `base`."""
        name = name.removeprefix(HF_PREFIX).strip()
        if (folder := base / Path(name.replace("\\", "/")).expanduser()).is_dir():
            if (folder / CONFIG_FILE).is_file():
                remedy = "Name their base model here, and give the folder as the weights"
                raise InputError.at(PLACE, f"'{name}' holds adapters", remedy)
            digest = hashlib.sha256()
            for path in sorted(file for pattern in _MODEL_FILES for file in folder.glob(pattern)):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            return cls(str(folder.resolve()), digest.hexdigest(), is_local=True)
        with _explaining(name):
            return cls(
                name,
                Path(_transformers().utils.cached_file(name, "config.json")).parent.name,
                False,
            )

    def load(self, kind: Any, **options: Any) -> Any:
        """Load the model or a part of it by one of the library's `Auto` classes."""
        version = {} if self.is_local else {"revision": self.version}
        with _explaining(self.name):
            return kind.from_pretrained(self.name, trust_remote_code=False, **version, **options)

    @property
    def vocabulary(self) -> int:
        return int(self.load(_transformers().AutoConfig).get_text_config().vocab_size)

    def tokenize(self, texts: list[str], length: int) -> Array:
        """Return ids of shape (texts, length), cut off or filled up with `PADDING`."""
        config = self.load(_transformers().AutoConfig).get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or -1
        most = positions - _reserved_positions(config) if positions > 0 else length
        if length > max(most, positions):
            cause = f"it is {length:,}, and the model reads at most {most:,} tokens"
            raise InputError.at("data.max_tokens", cause, "Lower it")
        rows = _tokenizer(self)(texts, truncation=True, max_length=min(length, most))["input_ids"]
        ids = np.full((len(texts), length), PADDING, np.int32)
        for stored, row in zip(ids, rows, strict=True):
            stored[: len(row)] = row
        return ids

    def encode(self, text: str) -> list[int]:
        """Return a text's ids, with no special tokens."""
        return list(_tokenizer(self)(text, add_special_tokens=False)["input_ids"])

    def decode(self, ids: Array) -> str:
        return str(_tokenizer(self).decode(ids.ravel().tolist()))


def _reserved_positions(config: Any) -> int:
    """Return how many positions no token can have. RoBERTa's kind count from the padding's id."""
    library = _transformers()
    if type(config) not in library.MODEL_MAPPING:
        return 0
    with torch.device("meta"):
        layers = library.AutoModel.from_config(config, trust_remote_code=False).named_modules()
    tables = (layer for name, layer in layers if name.endswith("position_embeddings"))
    paddings = (getattr(table, "padding_idx", None) for table in tables)
    return max((index + 1 for index in paddings if index is not None), default=0)


@dataclass(frozen=True)
class TransformerNetwork:
    pretrained: Pretrained
    adapters: Adapters | None
    num_outputs: int | None
    """The width of the head, or None for a language model."""

    def __call__(self) -> nn.Module:
        """Build the model. Under LoRA all copies share the memory of the base's frozen weights."""
        base, fresh = _base(self.pretrained, self.num_outputs)
        model: nn.Module = copy.deepcopy(base, {id(p): nn.Parameter(p) for p in base.parameters()})
        shared = {parameter.data_ptr() for parameter in base.parameters()}
        if self.adapters:
            self.adapters.add_to(model)
        for name, parameter in model.named_parameters():
            is_head = self.num_outputs and _is_head(name, base) and "original_module" not in name
            if is_head:
                parameter.requires_grad_(True)
            if parameter.requires_grad and parameter.data_ptr() in shared:
                parameter.data = parameter.data.clone()
            if is_head and bare_name(name) in fresh and parameter.ndim > 1:
                nn.init.normal_(parameter, std=_HEAD_STD)
        model.register_forward_pre_hook(_ShortenedIds(bool(self.num_outputs)), with_kwargs=True)
        return model

    def require_base_of(self, weights: Path, classes: Sequence[str]) -> None:
        """Refuse weights whose saved settings name another base, architecture or class order."""
        named = self.adapters.base if self.adapters else ""
        if self.adapters and named and not self._is_base(named, self.adapters.revision):
            cause = f"it is '{self.pretrained.name}', and {CONFIG_FILE} names '{named}' as the base"
            remedy = "Name that model. If it is the same one, correct base_model_name_or_path"
            raise InputError.at(PLACE, cause, remedy)
        if not (path := weights.with_name("config.json")).is_file():
            return
        saved, own = read_json(path), self.pretrained.load(_transformers().AutoConfig)
        labels = saved.get("id2label") or {}
        order = [labels.get(str(number)) for number in range(len(labels))]
        if set(order) == set(classes) and order != list(classes):
            cause = f"config.json beside the weights has the classes in the order {listing(order)}"
            raise InputError.at("data.classes", cause, "List them in that order")
        settings = json.loads(own.to_json_string(use_diff=False))
        differing = [
            key
            for key in saved
            if not _NOT_ARCHITECTURE.search(key)
            and not isinstance(saved[key], dict)
            and settings.get(key, saved[key]) != saved[key]
        ]
        if differing and "model_type" in saved:
            cause = f"it differs in {listing(differing)} from config.json beside the weights"
            raise InputError.at(PLACE, cause, "Name a folder with that configuration")

    def _is_base(self, named: str, revision: str) -> bool:
        own = self.pretrained
        if own.is_local and Path(named).is_absolute() and Path(named).is_dir():
            return Pretrained.named(named, Path()).version == own.version
        is_version = own.is_local or revision in ("", "main") or own.version.startswith(revision)
        return is_version and PureWindowsPath(named).name == PureWindowsPath(own.name).name


@dataclass(frozen=True)
class _ShortenedIds:
    """Turns stored ids into what the library takes. A call by its own keywords is left alone."""

    cuts_padding: bool

    def __call__(self, model: Any, args: tuple[Tensor, ...], named: dict[str, Any]) -> Any:
        if len(args) != 1 or named:
            return None
        ids = args[0]
        if self.cuts_padding and not torch._C._are_functorch_transforms_active():
            ids = ids[:, : max(1, int((ids != PADDING).any(dim=0).sum()))]
        padded = ids.masked_fill(ids == PADDING, model.config.get_text_config().pad_token_id or 0)
        return (), {"input_ids": padded, "attention_mask": (ids != PADDING).long()}


def _is_head(name: str, model: Any) -> bool:
    """Return whether a parameter lies outside the body, in what a classifier adds to it."""
    is_classifier = hasattr(model, "num_labels") and not model.can_generate()
    return is_classifier and not name.startswith(f"{model.base_model_prefix}.")


@lru_cache(maxsize=1)
def _base(pretrained: Pretrained, outputs: int | None) -> tuple[Any, frozenset[str]]:
    """Load the model, and return it with the names of the arrays that its files lack."""
    library, options = _transformers(), {"dtype": torch.float32, "output_loading_info": True}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if outputs is None:
            model, found = pretrained.load(library.AutoModelForCausalLM, **options)
        else:
            kind, sizes = library.AutoModelForSequenceClassification, {"num_labels": outputs}
            model, found = pretrained.load(kind, **options, **sizes, ignore_mismatched_sizes=True)
    for config in (model.config, model.config.get_text_config()):
        config.use_cache = False
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = _tokenizer(pretrained).eos_token_id
    mismatched = (key if isinstance(key, str) else key[0] for key in found["mismatched_keys"])
    fresh = frozenset([*found["missing_keys"], *mismatched])
    body = f"{model.base_model_prefix}."
    if lacking := sorted(name for name in fresh if name.startswith(body) and "pooler" not in name):
        cause = f"the files of '{pretrained.name}' lack {listing(lacking, 3)}"
        raise InputError.at(PLACE, cause, "Save the whole model with save_pretrained")
    if any("lora_" in name for name in found["unexpected_keys"]):
        cause = f"the files of '{pretrained.name}' hold adapters, which it has no place for"
        raise InputError.at(PLACE, cause, "Merge them with merge_and_unload(), and save it again")
    return model, fresh


@lru_cache(maxsize=1)
def _tokenizer(pretrained: Pretrained) -> Any:
    return pretrained.load(_transformers().AutoTokenizer)


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The hub's client and the loaders raise many types.
        remedy = (
            "Check the name and the connection, or give a folder that save_pretrained wrote. A "
            "model that needs code of its own has to be built in your own file"
        )
        cause = f"'{name}' cannot be loaded: {str(error).strip().splitlines()[0]}"
        raise InputError.at(PLACE, cause, remedy) from None


def _transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError:
        raise missing_extra(PLACE, "A model from transformers", "text") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def pretrained_of(model: ModelSettings, data: DataSettings, base: Path) -> Pretrained | None:
    """Return the source of the tokeniser that a spec's text is read with, if it has any."""
    if model.kind != "hf":
        return None
    if not data.text:
        cause = "a model from transformers reads text, and data.text names none"
        raise InputError.at(
            "model.name", cause, "Name the column, or build the model in your own file"
        )
    return Pretrained.named(model.name, base)


def tokenizer_of(pretrained: Pretrained | None, data: DataSettings) -> Tokenizer | None:
    return partial(pretrained.tokenize, length=data.max_tokens) if pretrained else None
