"""A network from transformers, by its name on the hub or from a folder, with LoRA if asked for.

No code from a hub or a folder is ever run.
"""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedaudit.data.settings import DataSettings
from fedaudit.data.tables.text_column import Tokenizer
from fedaudit.models.settings import HF_PREFIX, Lora, ModelSettings
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError, missing_extra

PLACE = "model.name"
PADDING = -1
"""Stands for "no token" in a stored record, whatever the model's own padding is."""
_HEAD_STD = 0.02
_MODEL_FILES = ("*.json", "*.safetensors", "*.bin", "*.txt", "*.model")


@dataclass(frozen=True)
class Pretrained:
    """Where a model and its tokeniser come from, fixed to one version."""

    name: str
    version: str
    """The hub's commit, or a digest of the folder's files."""
    is_local: bool

    @classmethod
    def named(cls, name: str, base: Path) -> Self:
        name = name.removeprefix(HF_PREFIX).strip()
        if (folder := base / Path(name.replace("\\", "/")).expanduser()).is_dir():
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
        """By one of the library's `Auto` classes."""
        version = {} if self.is_local else {"revision": self.version}
        with _explaining(self.name):
            return kind.from_pretrained(self.name, trust_remote_code=False, **version, **options)

    @property
    def vocabulary(self) -> int:
        return int(self.load(_transformers().AutoConfig).vocab_size)

    def tokenize(self, texts: list[str], length: int) -> Array:
        """(texts, length), cut off at that length and filled up with `PADDING`."""
        most = getattr(self.load(_transformers().AutoConfig), "max_position_embeddings", length)
        if length > most:
            cause = f"it is {length:,}, and the model reads at most {most:,} tokens"
            raise InputError.at("data.max_tokens", cause, "Lower it")
        rows = _tokenizer(self)(texts, truncation=True, max_length=length)["input_ids"]
        ids = np.full((len(texts), length), PADDING, np.int32)
        for stored, row in zip(ids, rows, strict=True):
            stored[: len(row)] = row
        return ids

    def encode(self, text: str) -> list[int]:
        """With no special tokens."""
        return list(_tokenizer(self)(text, add_special_tokens=False)["input_ids"])

    def decode(self, ids: Array) -> str:
        return str(_tokenizer(self).decode(ids.ravel().tolist()))


@dataclass(frozen=True)
class TransformerNetwork:
    pretrained: Pretrained
    lora: Lora | None
    num_outputs: int | None
    """None for a language model."""

    def __call__(self) -> nn.Module:
        """Under LoRA all copies share the base model's weights, so a process holds those once."""
        base, fresh = _base(self.pretrained, self.num_outputs)
        frozen = [
            p for name, p in base.named_parameters() if self.lora and not _is_head(name, base)
        ]
        model: nn.Module = copy.deepcopy(base, {id(parameter): parameter for parameter in frozen})
        if self.lora:
            _add_lora(model, self.lora)
        for name, parameter in model.named_parameters():
            if self.num_outputs and _is_head(name, base):
                parameter.requires_grad_(True)
            if name in fresh and parameter.ndim > 1 and _is_head(name, base):
                nn.init.normal_(parameter, std=_HEAD_STD)
        model.register_forward_pre_hook(_ShortenedIds(bool(self.num_outputs)), with_kwargs=True)
        return model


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
        padded = ids.masked_fill(ids == PADDING, model.config.pad_token_id or 0)
        return (), {"input_ids": padded, "attention_mask": (ids != PADDING).long()}


def _is_head(name: str, model: Any) -> bool:
    """Whether a parameter lies outside the body, in what a classifier adds to it."""
    is_classifier = hasattr(model, "num_labels") and not model.can_generate()
    return is_classifier and not name.startswith(f"{model.base_model_prefix}.")


@lru_cache(maxsize=1)
def _base(pretrained: Pretrained, outputs: int | None) -> tuple[Any, frozenset[str]]:
    """The model, and the names of the arrays that its files lack."""
    library, options = _transformers(), {"dtype": torch.float32, "output_loading_info": True}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if outputs is None:
            model, found = pretrained.load(library.AutoModelForCausalLM, **options)
        else:
            kind, sizes = library.AutoModelForSequenceClassification, {"num_labels": outputs}
            model, found = pretrained.load(kind, **options, **sizes, ignore_mismatched_sizes=True)
    config = model.config
    if outputs is None and "bert" in config.model_type and not config.is_decoder:
        cause = f"'{pretrained.name}' reads in both directions, and cannot predict the next token"
        raise InputError.at(PLACE, cause, "Name a causal model, such as hf:distilbert/distilgpt2")
    config.use_cache = False
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = _tokenizer(pretrained).eos_token_id
    mismatched = (key if isinstance(key, str) else key[0] for key in found["mismatched_keys"])
    return model, frozenset([*found["missing_keys"], *mismatched])


@lru_cache(maxsize=1)
def _tokenizer(pretrained: Pretrained) -> Any:
    return pretrained.load(_transformers().AutoTokenizer)


def _add_lora(model: Any, lora: Lora) -> None:
    try:
        import peft
    except ModuleNotFoundError:
        raise missing_extra("model.lora", "LoRA", "text") from None
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(
        model.config.model_type
    )
    body = dict(model.base_model.named_modules(prefix=model.base_model_prefix))
    linear = [name for name, layer in body.items() if isinstance(layer, nn.Linear)]
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or lora.rank,
        lora_dropout=lora.dropout,
        target_modules=lora.targets or usual or linear,
        fan_in_fan_out=not linear,
    )
    try:
        peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        raise InputError.at("model.lora.targets", str(error), "Name layers of the model") from None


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
    """The source of the tokeniser that a spec's text is read with."""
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
