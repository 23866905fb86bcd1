"""The tokens or codes that an update was trained on, grouped into records as far as it shows.

A trained embedding moves only the rows of tokens that were there. Under a frozen one, those tokens'
inputs lie in the span of the next layer's update (Petrov et al. 2024).
"""

import numpy as np
import torch
from torch import Tensor

from fedaudit.attacks.attack import Signals
from fedaudit.attacks.layer_inputs import Layer, layer_inputs, layers_of
from fedaudit.attacks.reconstruction.view import ReconstructionAttack, ReconstructionView
from fedaudit.federation.records import Records
from fedaudit.models.factory import ModelFactory
from fedaudit.support.arrays import Ints

_MOST_TOKENS = 4096
_MOST_POSITIONS = 64
_CLEAR_GAP = np.log(3)
_IN_SPAN = 0.02
_NEGLIGIBLE = 1e-4
_SHARE_OF_A_TOKEN = 0.3


class TokenReadout(ReconstructionAttack):
    name = "token-readout"
    reads_released = True

    def why_unfit(self, model: ModelFactory) -> str | None:
        if not model.takes_ids[0]:
            return "the model takes no tokens"
        return None if _layer(model) else "no trained layer gets the tokens or their embeddings"

    def cost(self, model: ModelFactory, steps: int, guesses: int) -> tuple[float, float]:
        layer = _layer(model)
        return 0.0, 0.1 if layer is None or layer.kind == "lookup" else 10.0

    def observe(self, view: ReconstructionView) -> Signals:
        """Return bags of tokens, of which the first holds every token that was found."""
        layer = _layer(view.network.factory)
        assert layer
        update = layer.matrix(view.descent).double().nan_to_num().cpu()
        if layer.kind == "lookup":
            start = layer.matrix(view.network.layout.views(view.before)).double().cpu()
            rows = (update - start * (update / start).nanmedian().nan_to_num()).T
            tokens = _standing_out(rows.norm(dim=1))
            bags = [tokens, *_grouped(tokens, rows[tokens], min(view.count, view.most_guesses))]
        else:
            bags = [_in_span(view, layer, update)]
        guesses = np.full((len(bags), max(1, *map(len, bags))), -1)
        for guess, bag in zip(guesses, bags, strict=True):
            guess[: len(bag)] = bag
        return {"guesses": guesses}


def _layer(model: ModelFactory) -> Layer | None:
    fixed = [layer for layer in layers_of(model) if layer.is_fixed]
    lookups = sorted((x for x in fixed if x.kind == "lookup"), key=lambda x: -x.inputs)
    dense = sorted(
        (x for x in fixed if x.kind == "dense" and x.positions > 1), key=lambda x: -x.outputs
    )
    return next(iter(lookups + dense), None)


def _standing_out(sizes: Tensor) -> Ints:
    """Return the tokens whose rows moved clearly more than the rest.

    An output layer that is tied to the embedding moves every row a little.
    """
    logs, order = (
        sizes.clamp(min=_NEGLIGIBLE * float(sizes.max()) or 1e-30).log().sort(descending=True)
    )
    gaps = -logs[: _MOST_TOKENS + 1].diff()
    if not len(gaps) or gaps.max() < _CLEAR_GAP:
        return order[:_MOST_TOKENS][logs[:_MOST_TOKENS] > logs.median() + _CLEAR_GAP].numpy()
    return order[: int(torch.nonzero(gaps >= _CLEAR_GAP).max()) + 1].numpy()


def _grouped(tokens: Ints, rows: Tensor, count: int) -> list[Ints]:
    """Group the tokens into records, where the model pools its tokens.

    Each row is then a sum of one vector for each record with that token. Tokens of one record
    alone have parallel rows, which give that record's vector.
    """
    if not len(tokens):
        return []
    directions = rows / rows.norm(dim=1, keepdim=True)
    is_parallel = directions @ directions.T > 1 - 1e-3
    is_free, bases = torch.ones(len(tokens), dtype=torch.bool), list[Tensor]()
    while len(bases) < min(count, rows.shape[1]) and is_free.any():
        alike = is_parallel[(is_parallel[:, is_free].sum(dim=1) * is_free).argmax()] & is_free
        bases.append(rows[alike][rows[alike].norm(dim=1).argmin()])
        is_free &= ~alike
    amounts = torch.linalg.lstsq(torch.stack(bases).T, rows.T, driver="gelsd").solution
    return [tokens[(own > _SHARE_OF_A_TOKEN).numpy()] for own in amounts]


def _in_span(view: ReconstructionView, layer: Layer, update: Tensor) -> Ints:
    """Return the tokens that lie in the update's span, if it has rank to spare."""
    _, strengths, directions = torch.linalg.svd(update, full_matrices=False)
    span = directions[strengths > _NEGLIGIBLE * strengths[0]].float().to(view.before.device)
    own = view.population
    tables = (
        x for x in view.network.load(view.before).modules() if isinstance(x, torch.nn.Embedding)
    )
    vocabulary = max((x.num_embeddings for x in tables), default=int(own.features().max()) + 1)
    if not 0 < len(span) < min(update.shape):
        return np.zeros(0, np.int64)
    ids = np.arange(vocabulary)
    texts = np.broadcast_to(
        ids.reshape(-1, *[1] * (own.source.ndim - 1)), (vocabulary, *own.source.shape[1:])
    )
    blanks = [np.broadcast_to(x[:1], (vocabulary, *x.shape[1:])) for x in own.extra_sources]
    tried = Records(texts, ids, np.zeros_like(ids), extra_sources=tuple(blanks))

    def missed(_: Layer, given: Tensor) -> Tensor:
        given = given[:, :_MOST_POSITIONS]
        within = (given @ span.T).square().sum(dim=2) / given.square().sum(dim=2)
        return torch.amin(1 - within.nan_to_num(), dim=1, keepdim=True)

    least = layer_inputs(view.network, view.before, tried, [layer], missed)[layer][:, 0]
    return np.asarray(ids[(least < _IN_SPAN**2).cpu().numpy()][:_MOST_TOKENS])
