"""Taking white noise out of a layer's update, which has no more rank than it has records."""

import numpy as np
import torch
from torch import Tensor

_SMALLEST_SIDE = 8
_TOLERANCE = 0.25


def denoised(matrix: Tensor) -> Tensor:
    """Return the matrix without its noise, or unchanged if it shows none.

    Singular values below σ(√rows + √columns) are dropped, and the others are shrunk (Gavish and
    Donoho 2017). The smaller half of the singular values gives σ.
    """
    short, long = sorted(matrix.shape)
    if short < _SMALLEST_SIDE:
        return matrix
    values, ratio = torch.linalg.svdvals(matrix), short / long
    found = values.quantile(values.new_tensor([0.25, 0.5])) / _noise_quantiles(ratio).to(values)
    if not (found[0] / found[1] - 1).abs() < _TOLERANCE or found[1] < 1e-5 * values[0]:
        return matrix
    scaled = values / found[1]
    kept = scaled > 1 + ratio**0.5
    shrunk = ((scaled[kept] ** 2 - ratio - 1) ** 2 - 4 * ratio).sqrt() / scaled[kept] * found[1]
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return torch.matmul(left[:, kept] * shrunk, right[kept])


def _noise_quantiles(ratio: float) -> Tensor:
    """Return the lower quartile and the median of pure noise's singular values, over σ√long."""
    values = np.linspace(1 - ratio**0.5, 1 + ratio**0.5, 2001)[1:]
    density = np.sqrt(np.maximum(4 * ratio - (values**2 - 1 - ratio) ** 2, 0)) / values
    return torch.tensor(np.interp([0.25, 0.5], density.cumsum() / density.sum(), values))
