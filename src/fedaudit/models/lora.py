"""Low-rank adapters: as a spec asks for them, or as the settings saved with them describe them."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

from fedaudit.data.naming import listing
from fedaudit.models.settings import Lora
from fedaudit.models.weights_file import SavedWeights
from fedaudit.models.weights_formats import read_json
from fedaudit.support.errors import Fault, InputError, missing_extra, raise_faults

CONFIG_FILE = "adapter_config.json"
_SPEC_KEYS = {
    "rank": "r",
    "alpha": "lora_alpha",
    "dropout": "lora_dropout",
    "targets": "target_modules",
}
_FOLLOWED = {
    *_SPEC_KEYS.values(),
    *("use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "bias", "lora_bias"),
    *("exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("modules_to_save", "ensure_weight_tying"),
}
_WITHOUT_EFFECT = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "eva_config"),
    *("base_model_name_or_path", "revision", "megatron_core", "qalora_group_size"),
    "runtime_config",
}
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_MERGE = "Merge it into its base with merge_and_unload(), save that model, and audit it"


@dataclass(frozen=True)
class Adapters:
    """The arguments of peft's `LoraConfig`."""

    arguments: str
    """As JSON, so that they can be hashed."""
    base: str = ""
    """The model that saved adapters name as their base."""
    revision: str = ""

    @classmethod
    def of(cls, lora: Lora | None, saved: SavedWeights | None) -> Self | None:
        """Return the adapters that the saved weights need, or else those that the spec asks for."""
        if saved and has_adapters(saved):
            if (path := saved.path.with_name(CONFIG_FILE)).is_file():
                return cls._read(path, lora)
            if lora is None or lora.alpha is None:
                cause = f"it holds LoRA adapters, and no {CONFIG_FILE} beside it gives their scale"
                remedy = "Copy that file too, or state rank and alpha in model.lora"
                raise InputError.at(saved.path, cause, remedy)
        if lora is None:
            return None
        stated = lora.model_dump() | {"alpha": lora.alpha or lora.rank}
        return cls(json.dumps({theirs: stated[ours] for ours, theirs in _SPEC_KEYS.items()}))

    @classmethod
    def _read(cls, path: Path, lora: Lora | None) -> Self:
        config = read_json(path)
        if config.get("init_lora_weights", True) in _STARTS_THAT_KEEP_THE_BASE:
            config.pop("init_lora_weights", None)
        others = [key for key in config if config[key] and key not in _FOLLOWED | _WITHOUT_EFFECT]
        if others or config.get("peft_type", "LORA") != "LORA":
            what = f"sets {listing(others)}" if others else f"is for {config['peft_type']}"
            raise InputError.at(path, f"it {what}, which the audit cannot follow", _MERGE)
        arguments = {key: config[key] for key in sorted(_FOLLOWED & config.keys())}
        stated = lora.model_dump(exclude_unset=True, exclude={"dropout"}) if lora else {}
        raise_faults(
            Fault(
                f"model.lora.{key}",
                f"it is {value}, and {CONFIG_FILE} says {config[_SPEC_KEYS[key]]}",
                "Remove it, so that the adapters are audited as they are served",
            )
            for key, value in stated.items()
            if value and _unordered(value) != _unordered(config.get(_SPEC_KEYS[key], value))
        )
        base, revision = (config.get(key) or "" for key in ("base_model_name_or_path", "revision"))
        return cls(json.dumps(arguments), str(base), str(revision))

    def add_to(self, model: Any) -> None:
        """Put new adapters into a model from transformers, and freeze the rest of it."""
        peft, arguments = _peft(), json.loads(self.arguments)
        usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        body = dict(model.base_model.named_modules(prefix=model.base_model_prefix))
        linear = [name for name, layer in body.items() if isinstance(layer, nn.Linear)]
        targets = arguments.get("target_modules") or usual.get(model.config.model_type) or linear
        arguments = {"fan_in_fan_out": not linear} | arguments | {"target_modules": targets}
        try:
            peft.inject_adapter_in_model(peft.LoraConfig(**arguments), model)
        except (ValueError, TypeError) as error:
            raise InputError.at("model.lora", str(error), "Name layers of the model") from None


def has_adapters(saved: SavedWeights) -> bool:
    """Return whether the weights are those of adapters, or hold some."""
    return saved.path.stem == "adapter_model" or any(".lora_" in name for name in saved)


def require_saved_scale(model: nn.Module, saved: SavedWeights) -> None:
    """Refuse a user's own model whose adapters have another scale than the saved settings give."""
    if not (has_adapters(saved) and saved.path.with_name(CONFIG_FILE).is_file()):
        return
    config = json.loads(Adapters._read(saved.path.with_name(CONFIG_FILE), None).arguments)
    alphas = config.get("alpha_pattern") or {}
    for name, layer in model.named_modules():
        if isinstance(layer, _peft().tuners.lora.LoraLayer):
            key = _peft().utils.other.get_pattern_key(alphas, name)
            alpha = alphas.get(key, config.get("lora_alpha", _peft().LoraConfig.lora_alpha))
            for adapter, rank in layer.r.items():
                served = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
                if not math.isclose(built := layer.scaling[adapter], served):
                    cause = f"it scales {name} by {built:g}, and {CONFIG_FILE} by {served:g}"
                    raise InputError.at("model.name", cause, "Build it with the saved settings")


def _unordered(value: object) -> object:
    return set(value) if isinstance(value, list) else value


def _peft() -> Any:
    try:
        import peft
    except ModuleNotFoundError:
        raise missing_extra("model.lora", "LoRA", "text") from None
    return peft
