"""Whether a language model continues a text word for word (after Carlini et al. 2021)."""

import torch
from torch import Tensor

LONG_RUN, SHORT_RUN = 10, 5


def is_continued(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return for each text whether greedy decoding from some prefix gives its next tokens.

    That takes ten tokens in a row. A short text needs half of its tokens, and at least five.
    Decoding follows a text exactly where each next token is the likeliest, so one pass tries
    every prefix.

    Args:
        outputs: The logits, as (texts, tokens, vocabulary).
        targets: Each position's next token, and a negative number where none follows.
    """
    is_right = outputs.argmax(dim=-1) == targets
    places = torch.arange(targets.shape[1], device=targets.device)
    runs = places - torch.where(is_right, -1, places).cummax(dim=1).values
    needed = (((targets >= 0).sum(dim=1) + 1) // 2).clamp(SHORT_RUN, LONG_RUN)
    return runs.amax(dim=1) >= needed
