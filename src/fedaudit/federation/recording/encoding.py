"""A safetensors file as pieces that point into the tensors' own memory.

The library joins the pieces, with two copies of the model that take longer than the disk does.
"""

import json
import sys
from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor

Piece = bytes | memoryview

# In the library's order, widest first, which keeps each tensor aligned.
_TYPES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
}
_ALIGNMENT = 8


def safetensors_pieces(tensors: Mapping[str, Tensor]) -> list[Piece]:
    """Joined, they are what `safetensors.torch.save` gives for contiguous tensors on the CPU."""
    if sys.byteorder != "little" or any(tensor.dtype not in _TYPES for tensor in tensors.values()):
        return [safetensors.torch.save(dict(tensors))]
    ranks = {dtype: rank for rank, dtype in enumerate(_TYPES)}
    entries, bodies, end = {}, [], 0
    for name in sorted(tensors, key=lambda name: (ranks[tensors[name].dtype], name)):
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        entries[name] = {
            "dtype": _TYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
        if size := tensor.numel():
            bodies.append(tensor.as_strided([size], [1]).view(torch.uint8).numpy().data)
    header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    return [len(header).to_bytes(8, "little"), header, *bodies]
