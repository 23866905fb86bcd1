"""One batch through a network, to explain what would otherwise fail deep inside training."""

import torch
from torch import Tensor, nn

from fedaudit.support.errors import InputError

PLACE = "model.name"


def require_logits(outputs: object, records: int, num_classes: int) -> Tensor:
    if not isinstance(outputs, Tensor):
        raise InputError.at(
            PLACE,
            f"the model returns a {type(outputs).__name__}, not a tensor",
            "Make forward return the logits alone",
        )
    if outputs.shape != (records, num_classes):
        one_logit = num_classes == 2 and outputs.numel() == records
        raise InputError.at(
            PLACE,
            f"for {records} records of {num_classes} classes the model returns shape "
            f"{tuple(outputs.shape)}, not {(records, num_classes)}",
            "Turn a single logit z into two, as torch.cat([torch.zeros_like(z), z], dim=1)"
            if one_logit
            else "Give the last layer num_classes outputs, and one row for each record",
        )
    if not outputs.is_floating_point() or not outputs.isfinite().all():
        raise InputError.at(
            PLACE,
            "the model's outputs are not finite floating-point numbers",
            "Make forward return logits, and look for a division by zero",
        )
    return outputs


def try_batch(model: nn.Module, inputs: Tensor, num_classes: int) -> None:
    """Answer and learn from one batch. What the model itself raises passes through."""
    with torch.no_grad():
        answers = require_logits(model.eval()(inputs.clone()), len(inputs), num_classes)
        again = model(inputs.clone())
    # Log-probabilities need no such refusal: they are logits of the same probabilities.
    if answers.min() >= 0 and (answers.sum(1) - 1).abs().max() < 1e-4:
        raise InputError.at(
            PLACE,
            "the model returns probabilities, which would train badly and hide leaks",
            "Remove the last softmax, so that it returns logits",
        )
    if not torch.allclose(answers, again, rtol=1e-4, atol=1e-6):
        raise InputError.at(
            PLACE,
            "the model answers one query in different ways, even in eval mode",
            "Use torch.nn.Dropout, or pass training=self.training to what is random",
        )
    logits = require_logits(model.train()(inputs.clone()), len(inputs), num_classes)
    if not logits.requires_grad:
        raise InputError.at(
            "model",
            "no trainable parameter affects the logits, so nothing would be learnt",
            "Freeze fewer layers, and do not detach the output",
        )
    if logits.grad_fn is not None and logits.grad_fn.name().startswith("Sigmoid"):
        raise InputError.at(
            PLACE,
            "the model ends in a sigmoid, which would train badly and hide leaks",
            "Remove it, so that the model returns logits",
        )
    labels = torch.arange(len(inputs)) % num_classes
    torch.autograd.backward(nn.functional.cross_entropy(logits, labels))
