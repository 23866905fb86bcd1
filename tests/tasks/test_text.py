"""Text, on a tiny GPT-2 that is made from a configuration."""

import numpy as np
import pandas as pd
import pytest
import torch

from fedaudit.federation.records import Records
from tests.helpers import auc, audit, faults_of, plan

WORDS = [*map(str, range(10)), *(f"w{n}" for n in range(50))]


def save_small_gpt(folder):
    import tokenizers
    import transformers

    vocabulary = {word: n for n, word in enumerate(["<unk>", "<end>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"unk_token": "<unk>", "eos_token": "<end>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        folder
    )
    sizes = {"n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
    plain = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    ends = {"bos_token_id": 1, "eos_token_id": 1}
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=len(vocabulary), **sizes, **plain, **ends)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_small_gpt(tmp_path_factory.mktemp("gpt"))


@pytest.fixture
def spec(folder):
    rng = np.random.default_rng(0)
    notes = [" ".join(rng.choice(WORDS[10:], rng.integers(6, 12))) for _ in range(150)]
    table = pd.DataFrame({"note": notes, "heading": [int(n.split()[-1][1:]) % 2 for n in notes]})

    def spec(task="language-model", model=(), secrets=0, **federation):
        is_language = task == "language-model"
        return {
            "task": {"name": task} | ({"secrets": secrets} if is_language else {}),
            "data": {"source": table, "text": "note", "max_tokens": 12}
            | ({} if is_language else {"label": "heading"}),
            "model": {"name": f"hf:{folder}", **dict(model)},
            "federation": {"clients": 2, "rounds": 2, "local_epochs": 8, "learning_rate": 0.01}
            | federation,
            "membership": {"reference_models": 0},
            "policy": {"max_auc": 0.6},
        }

    return spec


def test_memorised_texts_are_found(spec):
    report = audit(spec())
    assert report.verdict == "fail"
    for attack in ("loss", "start-ratio", "min-k", "ez-mia"):
        assert auc(report.arms[0], attack).low > 0.6, attack


def test_an_untrained_model_gives_no_leak_and_no_secret(spec):
    (arm,) = audit(spec(secrets=2, learning_rate=0.0, local_epochs=1)).arms
    figures = [found.metrics["auc"].value for found in arm.findings if not found.skipped]
    assert all(abs(figure - 0.5) < 0.17 for figure in figures)
    (table,) = [exhibit for exhibit in arm.exhibits if exhibit.id == "secrets"]
    assert [row[-1] for row in table.rows] == [0, 0, 0]


def test_a_memorised_secret_is_extracted(spec):
    tables = spec(secrets=1, clients=1, local_epochs=40)
    tables["data"]["limit"] = 30
    (arm,) = audit(tables).arms
    (table,) = [exhibit for exhibit in arm.exhibits if exhibit.id == "secrets"]
    assert {row[0]: row[-1] for row in table.rows} == {0: 0, 1: 1}
    assert any("can be extracted" in warning for warning in arm.warnings)


def test_perplexity_is_that_of_the_librarys_own_loss(spec, folder):
    import transformers

    tables = spec(learning_rate=0.0, local_epochs=1)
    dataset = plan(tables).arms[0].arm.dataset
    ids = torch.tensor(Records.of(dataset, dataset.test).features()).long()
    model = transformers.GPT2LMHeadModel.from_pretrained(folder)
    loss = model(ids.clamp(min=0), labels=ids.masked_fill(ids < 0, -100)).loss
    assert audit(tables).arms[0].utility.value == pytest.approx(loss.exp().item(), rel=1e-4)


def test_under_lora_only_adapters_travel_and_copies_share_the_base(spec):
    arm = plan(spec(model={"lora": {"rank": 2}})).arms[0].arm
    one, other = (arm.recipe.network(seed, "cpu") for seed in (0, 1))
    assert all("lora" in name for name in one.layout.by_name)
    tables = (next(network.load(network.initial).parameters()) for network in (one, other))
    assert len({table.data_ptr() for table in tables}) == 1


@pytest.mark.slow
def test_texts_are_classified(spec):
    report = audit(spec("classification", {"lora": {"rank": 4}}))
    assert report.arms[0].accuracy is not None
    assert auc(report.arms[0], "loss").value > 0.5


def test_the_cloak_is_refused_on_text(spec):
    (fault,) = faults_of(spec("classification") | {"defenses": [{"name": "augmixcloak"}]})
    assert "image" in fault


@pytest.mark.slow
def test_an_overtrained_model_regurgitates_and_its_start_does_not(spec):
    tables = spec(clients=1, rounds=1, local_epochs=60) | {"reconstruction": {}, "policy": {}}
    del tables["membership"]
    (arm,) = audit(tables).arms
    (found,) = (own for own in arm.findings if own.attack == "regurgitation")
    assert found.metrics["regurgitated"].low > 0.5
    assert found.details["regurgitated_by_the_start"] == 0
    assert all(control.held for control in arm.controls)
    assert {cell.observer: cell.verdict for cell in arm.cells}["outsider"] == "fail"
