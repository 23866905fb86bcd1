"""A network from timm, and its pretrained weights."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from torch import Tensor, nn

from fedaudit.models.settings import Normalization
from fedaudit.support.errors import InputError, missing_extra, suggest

PLACE = "model.name"


@dataclass(frozen=True)
class TimmNetwork:
    name: str
    dropout: float | None
    input_shape: tuple[int, ...]
    num_classes: int

    def __call__(self) -> nn.Module:
        """Build the architecture alone, which never opens a connection."""
        options = self._options()
        try:
            model: nn.Module = _timm().create_model(self.name, pretrained=False, **options)
        except Exception as error:
            raise InputError.at(
                PLACE,
                f"timm cannot build '{self.name}' for inputs of shape {self.input_shape}: {error}",
                "Choose another model, or another data.image_size",
            ) from None
        for layer in model.modules():
            # Opacus and other observers of a layer's output cannot follow a change in place.
            if getattr(layer, "inplace", False) is True:
                layer.inplace = False  # type: ignore[assignment]
        return model

    @property
    def version(self) -> str:
        return str(_timm().__version__)

    def download(self) -> tuple[dict[str, Tensor], Normalization]:
        """Fetch the weights without their classifier, and the normalisation that they expect."""
        options = self._options()
        try:
            model = _timm().create_model(self.name, pretrained=True, **options)
        except Exception as error:
            raise InputError.at(
                "model.pretrained",
                f"timm cannot fetch the weights of '{self.name}': {error}",
                "Check the connection, or give the weights as a file in model.weights",
            ) from None
        config = model.pretrained_cfg
        heads = config["classifier"]
        prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
        state = {
            key: value for key, value in model.state_dict().items() if not key.startswith(prefixes)
        }
        mean, std = list(config["mean"]), list(config["std"])
        if len(mean) != self.input_shape[0]:
            mean, std = [fmean(mean)], [fmean(std)]
        return state, Normalization(mean=mean, std=std)

    def _options(self) -> dict[str, Any]:
        timm = _timm()
        if len(self.input_shape) != 3:
            raise InputError.at(PLACE, "timm needs images, and the data is a table", "Use 'mlp'")
        # A hub address is no registered name either: every worker would fetch its configuration.
        if not timm.is_model(self.name):
            nearest = suggest(self.name.partition(".")[0], timm.list_models())
            remedy = "See timm.list_models()" if nearest.startswith("Use one of") else nearest
            raise InputError.at(PLACE, f"timm has no model '{self.name}'", remedy)
        try:
            config = timm.get_pretrained_cfg(self.name)
        except RuntimeError as error:
            remedy = "See timm.list_pretrained() for the tags"
            raise InputError.at(PLACE, str(error), remedy) from None
        options: dict[str, Any] = {"num_classes": self.num_classes, "in_chans": self.input_shape[0]}
        if self.dropout:
            options["drop_rate"] = self.dropout
        if config is not None and config.fixed_input_size:
            options["img_size"] = self.input_shape[1:]
        return options


def _timm() -> Any:
    try:
        import timm
    except ModuleNotFoundError:
        raise missing_extra(PLACE, "A timm model", "timm") from None
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise InputError.at(
            PLACE,
            f"timm is installed but does not load: {error}",
            "Install the torchvision that matches your torch",
        ) from None
    return timm
