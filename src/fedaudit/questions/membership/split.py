"""Whether a site's members and held-out records differ anyway, whatever a model was trained on.

No coin parted them. If they are of different years, scanners or classes, an attack can tell them
apart with no leak, and a leak can hide behind a difference that runs the other way.
"""

import warnings
from collections.abc import Mapping

import numpy as np
import torch
from torch.nn import functional

from fedaudit.attacks.attack import QueryAttack
from fedaudit.federation.records import Records
from fedaudit.jobs.job import Outputs
from fedaudit.questions.membership.findings import Truth
from fedaudit.questions.results import Control
from fedaudit.sources.federations import Federations
from fedaudit.stats.ranking import Ranking
from fedaudit.support.arrays import Bools, Floats, Ints
from fedaudit.support.estimate import Estimate, corrected
from fedaudit.support.seeding import stream

_FOLDS = 4
_MOST_RECORDS = 6000
_MOST_COLUMNS = 256
_THUMBNAIL = 6
_FALSE_ALARM = 0.004
"""Nominal. Cross-validated scores are not independent, so alarms come somewhat more often."""
_NEGLIGIBLE = 0.01


class SplitControl:
    """The control of a split that no coin made. It uses the local references, if there are any."""

    def __init__(self, local: Federations) -> None:
        self._local = local
        asking = [own for own in local.placed if isinstance(own.attack, QueryAttack)]
        self.jobs = local.signals(asking[0], local.references) if asking else ()

    def judge(self, truth: Truth, outputs: Outputs) -> Control:
        """Return whether members look like held-out records without the audited model."""
        local = self._local
        candidates = local.candidate_set.candidates(local.recipe.dataset)
        losses, rng = self._out_of_training(outputs), stream(local.seed, "split")
        return split_control(candidates, truth.mask[0], truth.units, losses, rng)

    def _out_of_training(self, outputs: Outputs) -> Floats | None:
        """Return each candidate's mean signal under the references that did not train on it."""
        own = [outputs[job] for job in self.jobs]
        signals = [output[name] for output in own for name in output if name.startswith("signal/")]
        if len(own) < 2 or len(signals) != len(own):
            return None
        is_out = ~np.array([job.mask for job in self._local.references])
        means: Floats = (np.stack(signals)[..., 0] * is_out).sum(axis=0) / is_out.sum(axis=0)
        return means


def split_control(
    records: Records,
    members: Bools,
    units: Ints,
    out_of_training: Floats | None,
    rng: np.random.Generator,
) -> Control:
    """Try to tell members from held-out records without the audited model.

    `out_of_training` is each record's log odds under the references that left it out.
    """
    order = rng.permutation(units.max() + 1)[units]
    rank = np.empty(len(units), dtype=np.int64)
    for side in (members, ~members):
        rank[side] = np.unique(order[side], return_inverse=True)[1]
    chosen = np.concatenate([_first(side, rank) for side in (members, ~members)])
    sample, inside, folds = records.take(chosen), members[chosen], rank[chosen] % _FOLDS
    features = _features(sample, rng)
    classes = (sample.labels[:, None] == np.unique(sample.labels)).astype(np.float32)
    with_labels = np.column_stack([features, classes])
    classifiers = {
        name: Ranking(_out_of_fold(kind, columns, inside, folds), inside, units[chosen])
        for name, kind, columns in (
            ("a linear classifier", "linear", with_labels),
            ("boosted trees", "trees", with_labels),
            # Among many features, a small sample would not show another mix of classes.
            ("the labels alone", "linear", classes),
        )
    }
    fit = _out_of_fold("linear", features, sample.labels, folds, of_own_class=True)
    losses = {"the loss of a linear model": Ranking(fit, inside, units[chosen])}
    if out_of_training is not None and np.isfinite(out_of_training).all():
        losses["the references' loss"] = Ranking(out_of_training, members, units)
    return _control(classifiers, losses)


def _control(classifiers: Mapping[str, Ranking], losses: Mapping[str, Ranking]) -> Control:
    confidence = corrected(1 - _FALSE_ALARM, len(classifiers) + len(losses))
    aucs = {name: ranking.auc(confidence) for name, ranking in {**classifiers, **losses}.items()}

    def differs(name: str, auc: Estimate) -> bool:
        # Cross-validation pulls a classifier under 0.5 by itself. A loss may differ either way.
        is_below = name in losses and (auc.high or 1) < 0.5 - _NEGLIGIBLE
        return is_below or (auc.low or 0) > 0.5 + _NEGLIGIBLE

    alarms = {name: auc for name, auc in aucs.items() if differs(name, auc)}
    figures = ", ".join(f"{name} {auc.value:.2f}" for name, auc in (alarms or aucs).items())
    if alarms:
        detail = (
            f"Members and held-out records differ anyway (AUC without the audited model: "
            f"{figures}), so the attacks show neither a leak nor its absence. Hold records out at "
            "random before the run."
        )
    else:
        detail = f"Without the audited model, members look like held-out records (AUC: {figures})."
    return Control(
        question="membership", kind="negative", held=not alarms, detail=detail, check="random-split"
    )


def _first(side: Bools, rank: Ints) -> Ints:
    """Take a bounded sample of one side, with at least one unit for each fold."""
    positions = np.flatnonzero(side)
    positions = positions[np.argsort(rank[positions], kind="stable")]
    return positions[: max(_MOST_RECORDS // 2, np.count_nonzero(rank[positions] < _FOLDS))]


def _features(records: Records, rng: np.random.Generator) -> Floats:
    """Return standardised columns, or for images a thumbnail and what a scanner would change."""
    blocks = []
    for chunk in records.chunks():
        inputs, _ = records.tensors(chunk, torch.device("cpu"))
        if inputs.ndim == 4:
            down, across = (inputs.diff(dim=axis).abs() for axis in (2, 3))
            maps = (inputs, inputs.square(), (inputs == 0).float(), down, across)
            summary = [values.mean(dim=(2, 3)).nan_to_num() for values in maps]
            thumbnail = functional.adaptive_avg_pool2d(inputs, _THUMBNAIL).flatten(1)
            extremes = [inputs.amin(dim=(2, 3)), inputs.amax(dim=(2, 3))]
            inputs = torch.cat([thumbnail, *summary, *extremes], dim=1)
        blocks.append(inputs.flatten(1).float().numpy())
    columns = np.concatenate(blocks)
    spread = columns.std(axis=0)
    scaled: Floats = (columns - columns.mean(axis=0)) / np.where(spread > 0, spread, 1)
    if (width := scaled.shape[1]) > _MOST_COLUMNS:
        scaled = scaled @ rng.normal(0, width**-0.5, (width, _MOST_COLUMNS)).astype(np.float32)
    return scaled


def _out_of_fold(
    kind: str, features: Floats, targets: Ints | Bools, folds: Ints, *, of_own_class: bool = False
) -> Floats:
    """Predict each record's membership, or its own class, from the other folds."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    scores = np.zeros(len(targets))
    for fold in np.unique(folds):
        held = folds == fold
        if len(np.unique(targets[~held])) < 2:
            continue
        if kind == "linear":
            model = LogisticRegression(C=0.1, max_iter=50)
        else:
            model = HistGradientBoostingClassifier(
                max_iter=15, max_depth=3, max_bins=31, early_stopping=False, random_state=0
            )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            chances = model.fit(features[~held], targets[~held]).predict_proba(features[held])
        wanted = targets[held, None] if of_own_class else True
        scores[held] = (chances * (model.classes_ == wanted)).sum(axis=1)
    return scores
