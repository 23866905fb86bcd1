import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model

from fedaudit.models.weights_file import read_weights
from fedaudit.support.errors import InputError

ONE = torch.ones(1)


class LeavesATrace:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("prefix", ["", "_module.", "module.", "_orig_mod.", "module._orig_mod."])
def test_wrappers_prefixes_load(tmp_path, create, save, prefix):
    state = dict(create(norm="batch").build(7).state_dict())
    save({prefix + name: tensor for name, tensor in state.items()}, tmp_path / "w.bin")
    torch.testing.assert_close(read_weights(tmp_path / "w.bin"), state)
    torch.testing.assert_close(create(norm="batch", weights="w.bin").build(0).state_dict(), state)


def test_a_training_checkpoint_in_half_precision_loads(tmp_path, create):
    state = create(norm="batch").build(7).state_dict()
    saved = {f"model.{name}": t.bfloat16() for name, t in state.items() if t.is_floating_point()}
    torch.save({"epoch": 3, "state_dict": saved}, tmp_path / "last.ckpt")
    loaded = create(norm="batch", weights="last.ckpt").build(0).state_dict()
    torch.testing.assert_close(loaded, state, atol=0, rtol=2**-8)


def test_tied_weights_and_a_layer_that_is_really_called_module_load(tmp_path, own):
    body = """
        net = nn.Module()
        net.module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        net.module[1].weight = net.module[0].weight
        return net
    """
    model = own(body).build(7)
    save_model(model, str(tmp_path / "w"))
    torch.testing.assert_close(own(body, weights="w").build(0).state_dict(), model.state_dict())
    torch.save(dict(list(model.state_dict().items())[1:]), tmp_path / "w")
    _, state = own(body).with_finished(read_weights(tmp_path / "w"))
    torch.testing.assert_close(state, dict(model.state_dict()))


def test_weights_for_other_classes_load_only_when_the_spec_says_so(tmp_path, create):
    source = create(classes=10).build(7)
    save_file(source.state_dict(), tmp_path / "w")
    with pytest.raises(InputError, match=r"\(10, 64\) where the model has \(3, 64\).*new_output"):
        create(weights="w")
    factory = create(weights="w", new_output_layer=True)
    assert factory.build(0).dense1.weight.equal(source.dense1.weight)
    assert not factory.build(0).output.weight.equal(factory.build(1).output.weight)


def test_every_kind_of_mismatch_is_listed(tmp_path, create):
    state = create().build(0).state_dict()
    state["extra"] = state.pop("dense1.bias")
    state["output.bias"][0] = torch.nan
    save_file(state, tmp_path / "w")
    with pytest.raises(InputError) as raised:
        create(weights="w")
    assert [fault.cause for fault in raised.value.faults] == [
        "the file lacks dense1.bias",
        "the model has no place for extra",
        "there is a NaN or an infinity in output.bias",
    ]


def test_a_pickled_object_is_refused_and_never_run(tmp_path):
    torch.save({"weight": LeavesATrace(tmp_path / "trace")}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="weights-only"):
        read_weights(tmp_path / "w.pt")
    assert not (tmp_path / "trace").exists()


@pytest.mark.parametrize("content", [{}, [1.0], {"epoch": 3}, torch.ones(1)])
def test_other_content_is_refused(tmp_path, content):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(InputError, match="other than named tensors"):
        read_weights(tmp_path / "w.pt")


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("length", [0, 5, 40, -1])
def test_a_file_cut_short_is_refused(tmp_path, save, length):
    path = tmp_path / "w"
    save({"weight": torch.ones(100)}, path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match="not a whole"):
        read_weights(path)


@pytest.mark.parametrize("name", ["absent.pt", ".", "nul\0.pt"])
def test_a_path_that_is_no_file_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="cannot read"):
        read_weights(tmp_path / name)


def under(prefix, state):
    return {f"{prefix}.{name}": tensor for name, tensor in state.items()}


@pytest.fixture
def states(create):
    return [dict(create().build(seed).state_dict()) for seed in (1, 2)]


@pytest.mark.parametrize(
    ("checkpoint", "left_out"),
    [
        (lambda s: {"state_dict": under("net", s) | {"criterion.pos_weight": ONE}}, "criterion"),
        (lambda s: {"n_averaged": torch.tensor(3)} | under("module", s), "n_averaged"),
        (lambda s: {"weights": s, "optimizer": {"state": {0: {"exp_avg": ONE}}}}, "optimizer"),
        (lambda s: {"model": s, "ema": s, "best_dice": ONE}, "best_dice"),
        (lambda s: under("model", s) | under("ema", s) | {"ema.decay": ONE}, "ema.decay"),
    ],
)
def test_what_belongs_to_the_training_is_left_out_with_a_note(
    tmp_path, create, states, checkpoint, left_out
):
    torch.save(checkpoint(states[0]), tmp_path / "w")
    factory = create(weights="w")
    torch.testing.assert_close(dict(factory.build(0).state_dict()), states[0])
    assert left_out in " ".join(factory.warnings())


@pytest.mark.parametrize(
    ("checkpoint", "key"),
    [
        (lambda raw, ema: {"state_dict": raw, "state_dict_ema": ema}, "state_dict_ema"),
        (lambda raw, ema: {"state_dict": under("model", raw) | under("ema", ema)}, "ema"),
        (lambda raw, ema: raw | under("module", ema), "module"),
        (lambda raw, ema: {"model": raw, "ema": {"shadow": [*ema.values()]}}, "ema.shadow"),
        (lambda raw, ema: {"net": raw, "callbacks": {"Avg": ema}}, "callbacks.Avg"),
    ],
)
def test_a_second_model_in_a_file_has_to_be_chosen(tmp_path, create, states, checkpoint, key):
    torch.save(checkpoint(*states), tmp_path / "w")
    with pytest.raises(InputError, match=f"different weights.*w:{key}"):
        create(weights="w")
    torch.testing.assert_close(dict(create(weights=f"w:{key}").build(0).state_dict()), states[1])


@pytest.mark.parametrize(
    ("checkpoint", "words"),
    [
        (lambda s: {"model": s, "temperature": ONE}, "no place for temperature"),
        (lambda s: {"model": s, "head": {"weight": ONE}}, "no place for head.weight"),
        (lambda s: under("body", s) | {"scale": ONE}, "no place for scale"),
        (lambda s: s | {"output.weight": s["output.weight"].char()}, "whole numbers"),
    ],
)
def test_what_could_change_the_answers_is_never_skipped(
    tmp_path, create, states, checkpoint, words
):
    torch.save(checkpoint(states[0]), tmp_path / "w")
    with pytest.raises(InputError, match=words):
        create(weights="w")


def test_a_list_of_arrays_and_every_shard_are_read(tmp_path, create, states):
    state = states[0]
    np.savez(tmp_path / "round.npz", *state.values())
    places = {name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(state)}
    for file in set(places.values()):
        save_file({n: state[n] for n in state if places[n] == file}, tmp_path / file)
    with pytest.raises(InputError, match="one of several shards"):
        create(weights=file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for name in ("round.npz", file, "."):
        torch.testing.assert_close(dict(create(weights=name).build(0).state_dict()), state)
