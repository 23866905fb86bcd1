import pytest
import safetensors.torch
import torch

from fedaudit.federation.recording.folder import safetensors_pieces

COMMON = (torch.float16, torch.int32, torch.float64, torch.bfloat16, torch.int64, torch.float32)


def tensors_of(dtypes):
    values = torch.arange(-9, 15)
    shaped = {
        "matrix": values[3:18].reshape(3, 5),
        'ä "quoted"\tname': values[5:8],
        "scalar": values[7],
        "empty": values[:0].reshape(0, 4),
        "column": values[:1].reshape(1, 1).T,
    }
    return {
        f"{name}.{at}": tensor.to(dtype).clone()
        for at, dtype in enumerate(dtypes)
        for name, tensor in shaped.items()
    }


@pytest.mark.parametrize("dtypes", [COMMON, (torch.float32,), (torch.float32, torch.bool)])
def test_the_pieces_are_the_file_that_the_library_writes(dtypes):
    tensors = tensors_of(dtypes)
    pieces, whole = safetensors_pieces(tensors), safetensors.torch.save(tensors)
    assert b"".join(pieces) == whole
    assert sum(map(len, pieces)) == len(whole)


def test_a_view_gives_its_own_values_and_is_not_copied():
    storage = torch.arange(10.0)
    pieces = safetensors_pieces({"view": storage[4:7]})
    storage[5] = -1
    assert safetensors.torch.load(b"".join(pieces))["view"].tolist() == [4, -1, 6]
