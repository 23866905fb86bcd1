"""How strong the membership attacks are, over models, optimisers, tasks and protocols.

python -m benchmarks.strength DATA [ROW...]

DATA is a folder with mnist.npz, diabetes-stays.csv, hippocampus.zip and clinical-notes.csv.
It calls nothing but `fedaudit.run`, so it measures any release.
"""

import argparse
import json
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import fedaudit

OBSERVERS = ("outsider", "participant", "server")
Tables = dict[str, Any]


def rows(data: Path, folder: Path) -> dict[str, Tables]:
    """Return each row's spec. Unless it says otherwise, four clients train 5 rounds by Adam."""
    digits = {"source": str(data / "mnist.npz"), "limit": 2500, "image_size": 16}
    sgd = {"optimizer": "sgd", "learning_rate": 0.05}
    stays = {"source": str(data / "diabetes-stays.csv"), "label": "readmitted", "group": "patient"}
    scans = {"source": str(data / "hippocampus.zip"), "slices": 2, "image_size": 16}
    notes = {"source": str(data / "clinical-notes.csv"), "text": "section_text", "max_tokens": 16}
    noise = [{"name": "local-dp", "noise_multiplier": 0.01}]
    return {
        "MLP, SGD": {"data": digits, "federation": sgd},
        "MLP, SGD, 10 epochs": {
            "data": digits,
            "federation": sgd | {"local_epochs": 10, "learning_rate": 0.1, "momentum": 0.9},
        },
        "MLP, half the clients, FedAdam": {
            "data": digits,
            "federation": {"client_fraction": 0.5, "aggregator": "fedadam", "rounds": 8},
        },
        "MLP, ring": {"data": digits, "federation": {"topology": "ring"}},
        "MLP, local-dp": {"data": digits, "defenses": noise},
        "MLP, dp-sgd at ε = 8": {
            "data": digits,
            "federation": sgd | {"learning_rate": 0.5, "batch_size": 64},
            "defenses": [{"name": "dp-sgd", "epsilon": 8.0}],
        },
        "CNN with BatchNorm": {
            "data": digits | {"limit": 1500},
            "model": {"name": "cnn", "norm": "batch"},
        },
        "Table with groups": {"data": stays | {"limit": 2500}},
        "U-Net": {
            "task": {"name": "segmentation"},
            "data": scans,
            "model": {"name": "unet", "channels": [8, 16]},
            "federation": {"batch_size": 16, "learning_rate": 0.003},
        },
        "Language model, LoRA": {
            "task": {"name": "language-model"},
            "data": notes | {"limit": 600},
            "model": {"name": f"hf:{folder / 'gpt'}", "lora": {"rank": 8}},
            "federation": {"batch_size": 16, "rounds": 3},
        },
    }


def save_small_gpt(notes: Path, folder: Path) -> None:
    """Save an untrained GPT-2 of two layers, whose tokens are the notes' 500 commonest words."""
    import tokenizers
    import transformers

    counts = Counter(re.findall(r"\w+", " ".join(pd.read_csv(notes)["section_text"])))
    words = ["<unk>", "<end>", *(word for word, _ in counts.most_common(500))]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"unk_token": "<unk>", "eos_token": "<end>"}
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
    fast.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_positions": 32, "n_embd": 64, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=len(words), **sizes, bos_token_id=1, eos_token_id=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def measured(tables: Tables, seed: int, cache: Path) -> dict[str, dict[str, tuple[float, float]]]:
    """Return the AUC and the TPR at 1% FPR of each observer's attacks."""
    spec = {"seed": seed, "membership": {"reference_models": 2}, **tables}
    spec["federation"] = {"rounds": 5, **tables.get("federation", {})}
    figures: dict[str, dict[str, tuple[float, float]]] = {observer: {} for observer in OBSERVERS}
    for finding in fedaudit.run(spec, workers=1, cache=cache).arms[-1].findings:
        if "tpr_at_1pct_fpr" in finding.metrics:
            auc, tpr = (finding.metrics[name].value or 0.0 for name in ("auc", "tpr_at_1pct_fpr"))
            figures[finding.observer][finding.attack] = round(auc, 3), round(tpr, 3)
    return figures


def cells(figures: dict[str, dict[str, tuple[float, float]]], observer: str) -> list[str]:
    """Return an observer's best AUC without unmixing, and with it alone."""
    able = [figures[own] for own in OBSERVERS[: OBSERVERS.index(observer) + 1]]
    sides = (
        [auc for own in able for name, (auc, _) in own.items() if (name == "unmixing") == is_new]
        for is_new in (False, True)
    )
    return [f"{max(aucs):.2f}" if aucs else "" for aucs in sides]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.strength", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("rows", nargs="*", help="Parts of the names of the rows to run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every-attack", action="store_true")
    options = parser.parse_args()
    print("| Federation | Participant: the others | `unmixing` | Server: the others | `unmixing` |")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for row, tables in rows(options.data.resolve(), folder).items():
            if options.rows and not any(part in row for part in options.rows):
                continue
            if "lora" in tables.get("model", {}):
                save_small_gpt(options.data / "clinical-notes.csv", folder / "gpt")
            figures = measured(tables, options.seed, folder / "cache")
            found = [*cells(figures, "participant"), *cells(figures, "server")]
            print(f"| {row} | {' | '.join(found)} |", flush=True)
            if options.every_attack:
                print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
