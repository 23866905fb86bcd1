"""Models from transformers and their adapters, against the libraries' own outputs."""

import json

import numpy as np
import pytest
import torch

from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from fedaudit.models.transformer import Pretrained
from fedaudit.models.weights_file import read_weights
from fedaudit.support.errors import InputError
from fedaudit.tasks.language_model import LanguageModel

IDS = torch.tensor([[3, 4, 5, 6, 7, 8], [9, 8, 7, 6, 5, 4]])
BLANKS = np.zeros((1, 6), np.int32), np.zeros(1, np.int64)
SIZES = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 8, "max_position_embeddings": 8, "pad_token_id": 1}


def saved(folder, kind, auto="AutoModel", **keys):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(12)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "base")
    config = transformers.AutoConfig.for_model(kind, **(keys or SIZES))
    getattr(transformers, auto).from_config(config).save_pretrained(folder / "base")


def factory_in(folder, task=2, **keys):
    return ModelFactory.create(ModelSettings(name="hf:base", **keys), folder, (6,), task, BLANKS)


def language_faults(folder):
    task = LanguageModel(["all"])
    task.vocabulary = Pretrained.named("base", folder).vocabulary
    return factory_in(folder, task).check(IDS.numpy(), IDS.numpy())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("bert"), "bert")
    return folder


def tuned(folder, **keys):
    """Save trained adapters as peft does, and return the logits that it serves."""
    import peft
    import transformers

    base = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2, **keys)).eval()
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * torch.randn_like(parameter) / 3
    model.save_pretrained(folder / "adapter")
    return model(input_ids=IDS).logits


@pytest.mark.parametrize(
    "keys",
    [
        {"lora_alpha": 32, "use_rslora": True, "bias": "all"},
        {"use_dora": True, "target_modules": ["key", "dense", "word_embeddings"]},
        {"rank_pattern": {"query": 3}, "alpha_pattern": {"value": 1}, "layers_to_transform": [1]},
        {"modules_to_save": ["LayerNorm"]},
    ],
)
def test_adapters_answer_as_peft_serves_them(folder, keys):
    untouched = factory_in(folder, lora={"rank": 2})
    before, served = untouched.forward(untouched.build(0).eval(), IDS), tuned(folder, **keys)
    started = factory_in(folder, weights="adapter")
    torch.testing.assert_close(started.forward(started.build(0).eval(), IDS), served)
    finished, state = untouched.with_finished(read_weights(folder / "adapter"))
    (model := finished.build(0).eval()).load_state_dict(state, strict=False)
    torch.testing.assert_close(finished.forward(model, IDS), served)
    assert untouched.forward(untouched.build(0).eval(), IDS).equal(before)


@pytest.mark.parametrize(
    ("edit", "lora", "words"),
    [
        ({}, {"alpha": 2}, "adapter_config.json says 8"),
        ({"init_lora_weights": "pissa"}, {}, "sets init_lora_weights"),
        ({"layer_replication": [[0, 1]]}, {}, "sets layer_replication"),
        ({"base_model_name_or_path": "someone/other"}, {}, "names 'someone/other'"),
        (None, {"rank": 2}, "gives their scale"),
    ],
)
def test_adapters_that_would_be_served_otherwise_are_refused(folder, edit, lora, words):
    tuned(folder)
    config = json.loads((path := folder / "adapter/adapter_config.json").read_text())
    path.unlink() if edit is None else path.write_text(json.dumps(config | edit))
    with pytest.raises(InputError, match=words):
        factory_in(folder, weights="adapter", lora=lora)


@pytest.mark.parametrize("kind", ["electra", "ernie"])
@pytest.mark.parametrize("is_decoder", [False, True])
def test_a_language_model_that_sees_the_next_token_is_refused(tmp_path, kind, is_decoder):
    saved(tmp_path, kind, "AutoModelForCausalLM", **SIZES, is_decoder=is_decoder)
    causes = [fault.cause for fault in language_faults(tmp_path)]
    assert ["both directions" in cause for cause in causes] == ([] if is_decoder else [True])


def test_a_configuration_with_a_text_part_is_read(tmp_path):
    text = SIZES | {"num_key_value_heads": 1, "head_dim": 4}
    vision = {key: SIZES[key] for key in list(SIZES)[1:5]} | {"image_size": 8, "patch_size": 4}
    parts = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4}
    saved(tmp_path, "gemma3", "AutoModelForCausalLM", **parts)
    assert language_faults(tmp_path) == []


def test_texts_are_cut_to_the_positions_that_roberta_leaves_for_tokens(tmp_path):
    saved(tmp_path, "roberta")
    ids = (base := Pretrained.named("base", tmp_path)).tokenize(["2 3 4 5 6 7 8 9 10"], 8)
    assert ids.tolist() == [[2, 3, 4, 5, 6, 7, -1, -1]]
    assert factory_in(tmp_path).check(ids) == []
    with pytest.raises(InputError, match="at most 6 tokens"):
        base.tokenize(["2"], 9)
