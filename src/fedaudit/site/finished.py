"""Planning the audit of a finished model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedaudit.audit.loading import SpecSource
from fedaudit.audit.plan import Plan, real_run_plan
from fedaudit.federation.network import Network
from fedaudit.federation.own_loop import load_loop, loop_for, try_loop
from fedaudit.federation.records import Records
from fedaudit.federation.settings import FederationSettings
from fedaudit.models.factory import ModelFactory
from fedaudit.models.finished import FinishedNetwork, read_finished
from fedaudit.models.fitted_estimator import FittedEstimator, can_refit
from fedaudit.models.weights_file import SavedWeights, read_weights
from fedaudit.site.records import load_site_records, site_task, task_and_model
from fedaudit.site.spec import SiteSpec, load_site_spec
from fedaudit.sources.finished import FinishedModel
from fedaudit.sources.recipe import Recipe
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError
from fedaudit.support.usercode import UserCode, blaming_user_code

_ONE_FEDERATION = {
    "topology": "server",
    "secure_aggregation": False,
    "local_layers": [],
    "client_fraction": 1.0,
}
_NO_CLONES = (
    "The estimator cannot be cloned and fitted afresh, so there are no references. Give one that "
    "has `fit` and `get_params`, and no part that is frozen or fitted beforehand."
)


def plan_finished_model(given: object, source: SpecSource, store: Path) -> Plan:
    """Read a finished model and its records, and plan its audit.

    Args:
        given: A file of weights or of trees, `file.py:function`, or the model itself.
        source: The spec.
        store: The folder that the records are decoded into.
    """
    with blaming_user_code():
        model = read_finished(given)
        if isinstance(model, FinishedNetwork):
            spec = load_site_spec(source, needs_training=False)
            spec, recipe, weights = _open_network(model, spec, store)
        else:
            spec = load_site_spec(source, needs_training=False, trains_itself=True)
            spec, recipe, weights = _open_estimator(model, spec, store)
    if spec.policy:
        # Every observer has the finished model, so the limits hold whomever the policy names.
        policy = spec.policy.model_copy(update={"observers": ["outsider"]})
        spec = spec.model_copy(update={"policy": policy})
    return real_run_plan(spec, FinishedModel(recipe, spec.seed, spec.site, weights))


def _open_network(
    model: FinishedNetwork, spec: SiteSpec, store: Path
) -> tuple[SiteSpec, Recipe, Array]:
    train, settings = spec.federation.train, spec.model
    loop = None if train is None else load_loop(train, spec.base)
    if model.architecture and "model" not in spec.model_fields_set:
        settings = settings.model_copy(update={"name": model.architecture})
    if settings.weights and _is_same(model.weights, spec.base / settings.weights):
        settings = settings.model_copy(update={"weights": None})
    spec = spec.model_copy(update={"model": settings})
    dataset, factory = task_and_model(spec, load_site_records(spec, None, store))
    factory, state = factory.with_finished(model.weights)
    network = Network(factory, 0)
    weights = network.layout.pack(network.layout.views(network.initial) | state)
    if spec.attacking.reference_models:
        if weights.equal(network.initial):
            cause = "it gives the finished weights, from which no reference can start"
            raise InputError.at("model.name", cause, "Name the network as it was before training")
        loop = loop_for(loop, factory, spec.federation)
    if loop:
        try_loop(loop, factory, Records.of(dataset, dataset.train))
    federation = spec.federation.model_copy(update=_ONE_FEDERATION)
    return (
        spec,
        Recipe(dataset, factory, federation, (len(dataset.train),), (), loop),
        weights.numpy(),
    )


def _open_estimator(code: UserCode, spec: SiteSpec, store: Path) -> tuple[SiteSpec, Recipe, Array]:
    """Return a recipe whose one client, in its one round, fits a clone of the estimator."""
    try:
        records = load_site_records(spec, None, store)
    except InputError:  # Missing numbers are refused, though many estimators take them.
        spec = spec.model_copy(update={"data": spec.data.model_copy(update={"keep_gaps": True})})
        records = load_site_records(spec, None, store)
    task, dataset = site_task(spec, records)
    keeps_gaps = spec.data.keep_gaps and not spec.data.standardize and len(dataset.input_shape) == 1
    fitted, estimator = FittedEstimator.of(code, dataset, task, keeps_gaps=keeps_gaps), code.load()
    notes = (fitted.refitting_note,) if fitted.refitting_note else ()
    if not can_refit(estimator):
        unaided = spec.attacking.model_copy(update={"reference_models": 0})
        spec, notes = spec.model_copy(update={"membership": unaided}), (_NO_CLONES,)
    factory = replace(ModelFactory.for_estimator(fitted), notes=notes)
    federation = FederationSettings(clients=1, rounds=1)
    spec = spec.model_copy(update={"model": factory.settings, "federation": federation})
    loop = loop_for(None, factory, federation)
    recipe = Recipe(dataset, factory, federation, (len(dataset.train),), (), loop)
    return spec, recipe, np.zeros(len(dataset), np.float32)


def _is_same(saved: SavedWeights, path: Path) -> bool:
    """Return whether the spec's starting weights are the finished ones."""
    try:
        other = read_weights(path.expanduser())
    except InputError:  # The model's own reading reports it.
        return False
    return saved.keys() == other.keys() and all(saved[name].equal(other[name]) for name in saved)
