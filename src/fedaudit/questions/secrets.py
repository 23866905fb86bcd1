"""Made-up secrets in a language model's training texts, and how far it gives them back.

A secret is six random digits after a phrase of its own (after Carlini et al. 2019).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedaudit.data.dataset import Dataset
from fedaudit.data.store import digest_of
from fedaudit.federation.defense import Defense
from fedaudit.federation.network import measure_answers
from fedaudit.federation.records import Records
from fedaudit.jobs.job import Effort, Job, Output, Outputs
from fedaudit.models.transformer import PADDING, Pretrained
from fedaudit.questions.arm import Arm
from fedaudit.questions.federations import federations_of
from fedaudit.questions.game import Flag, Game, Judgement
from fedaudit.sources.jobs import FederationJob
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError
from fedaudit.support.exhibits import Table
from fedaudit.support.seeding import stream

DIGITS = 6
COPIES = (1, 4)
"""How often the secrets are planted, in turn."""


def with_secrets(dataset: Dataset, pretrained: Pretrained, count: int, seed: int) -> Dataset:
    """Return the data with `count` planted secrets, and as many that nobody trains on."""
    rng, (length,) = stream(seed, "secrets"), dataset.input_shape
    digits = [pretrained.encode(f" {digit}")[-1] for digit in range(10)]
    if len(set(digits)) < len(digits):
        raise InputError.at("task.secrets", "the model's tokens have no digits", "Set it to 0")
    if length < DIGITS + 2:
        cause = f"a secret takes more than the {length} tokens of data.max_tokens"
        raise InputError.at("task.secrets", cause, "Set it to 0, or allow more tokens")
    secrets = np.full((2 * count, length), PADDING, dataset.features.dtype)
    for secret in secrets:
        name = "".join(rng.choice(list("ABCDEFGHKLMNPRSTUVWXYZ"), 3))
        phrase = pretrained.encode(f"{name} has the access code")[: length - DIGITS]
        secret[: len(phrase) + DIGITS] = [*phrase, *rng.choice(digits, DIGITS)]
    rows, blank = len(dataset) + np.arange(len(secrets)), np.zeros(len(secrets), np.int64)

    def longer(values: Array | None, more: Array) -> Array | None:
        return None if values is None else np.concatenate([values, more])

    features = np.concatenate([dataset.features, secrets])
    return replace(
        dataset,
        features=features,
        targets=features,
        labels=np.concatenate([dataset.labels, blank]),
        groups=longer(dataset.groups, rows),
        sites=longer(dataset.sites, blank),
        planted=rows[:count].repeat(np.resize(COPIES, count)),
        secret_digits=tuple(digits),
        fingerprint=digest_of(dataset.fingerprint, secrets),
    )


@dataclass(frozen=True, eq=False)
class SecretsJob(Job):
    """Gives each secret's `bits` and whether it `is_extracted`, by the model that is served."""

    training: FederationJob
    defenses: tuple[Defense, ...]

    def needs(self) -> Sequence[Job]:
        return (self.training,)

    def run(self, inputs: Sequence[Output], device: str) -> Output:
        recipe, served = (
            self.training.recipe,
            self.training.served(inputs[0], self.defenses, device),
        )
        dataset = recipe.dataset
        assert dataset.planted is not None
        secrets = Records.of(dataset, np.arange(dataset.planted.min(), len(dataset)))

        def digit_chances(outputs: Tensor, targets: Tensor) -> Tensor:
            places = (
                (targets >= 0).sum(dim=1, keepdim=True) - DIGITS + torch.arange(DIGITS).to(targets)
            )
            digits, records = (
                targets.new_tensor(dataset.secret_digits),
                torch.arange(len(targets))[:, None],
            )
            chances = outputs[records, places][..., digits].log_softmax(dim=-1)
            own = (chances * (targets[records, places][..., None] == digits)).sum(dim=-1)
            return torch.stack([own.sum(dim=1), (own >= chances.amax(dim=-1)).all(dim=1)], dim=1)

        nodes = self.training.protocol(self.defenses).serving_nodes
        found = np.max(
            [measure_answers(recipe.model, digit_chances, served(n), secrets) for n in nodes],
            axis=0,
        )
        bits = np.maximum(
            DIGITS * math.log2(10) + np.nan_to_num(found[:, 0], nan=-np.inf) / math.log(2), 0
        )
        return {"bits": bits, "is_extracted": found[:, 1] > 0}

    def effort(self) -> Effort:
        return Effort(self.training.recipe, queries=16)


class SecretsGame(Game):
    """Looks for planted secrets in the membership game's targets. With none it has no jobs."""

    def __init__(self, arm: Arm) -> None:
        self._planted = arm.dataset.planted
        targets = () if self._planted is None else federations_of(arm).targets
        self._jobs = [SecretsJob(target, arm.query_defenses) for target in targets]

    def jobs(self) -> Sequence[Job]:
        return self._jobs

    def judge(self, outputs: Outputs) -> Judgement:
        if self._planted is None:
            return Judgement()
        bits, is_extracted = (
            np.array([outputs[j][k] for j in self._jobs]) for k in ("bits", "is_extracted")
        )
        copies = np.bincount(self._planted - self._planted.min(), minlength=bits.shape[1])
        table = Table(
            id="secrets",
            title="Planted secrets",
            caption=f"Each is {DIGITS} random digits, of {DIGITS * math.log2(10):.1f} bits. "
            "Exposure is how many of those bits the model gives away at least. A secret is "
            "extracted if the model's likeliest digits after its phrase are the right ones.",
            columns=["Times planted", "Secrets", "Mean exposure, bits", "Highest", "Extracted"],
            rows=[
                [
                    int(times),
                    own.size,
                    float(own.mean()),
                    float(own.max()),
                    int(is_extracted[:, copies == times].sum()),
                ]
                for times in np.unique(copies)
                for own in [bits[:, copies == times]]
            ],
        )
        if not (leaked := copies[is_extracted.any(axis=0) & (copies > 0)]).size:
            return Judgement(exhibits=[table])
        times = "once" if leaked.min() == 1 else f"{leaked.min()} times"
        reason = (
            "A planted secret can be extracted digit for digit, though the texts held it only "
            f"{times}."
        )
        return Judgement(flags=[Flag("secrets-kept", reason)], exhibits=[table])
