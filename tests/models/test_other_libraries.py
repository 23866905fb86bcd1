"""Keras's and scikit-learn's models in a federation, against those libraries' own results."""

import os

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, PoissonRegressor, SGDClassifier, SGDRegressor

from fedaudit.federation.network import Network
from fedaudit.federation.records import Records
from fedaudit.models.weights_file import by_position
from tests.helpers import auc, audit, faults_of, plan

os.environ.setdefault("KERAS_BACKEND", "torch")
RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(90, 4)).astype(np.float32)


def spec_of(build, x=ROWS, y=None, task="classification", **federation):
    return {
        "task": {"name": task},
        "data": {"source": (x, np.arange(len(x)) % 3 if y is None else y)},
        "model": {"name": build},
        "federation": {"clients": 1, "rounds": 2, **federation},
    }


def numbered(arrays):
    return {str(number): torch.as_tensor(array) for number, array in enumerate(arrays)}


def last_round(tables):
    arm = plan(tables).arms[0].arm
    records = Records.of(arm.dataset, arm.dataset.train)
    *_, last = simulator = arm.recipe.simulator([records], 0, "cpu")
    return simulator.network, last.after[0], records


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("build", "y", "task"),
    [
        (lambda: LogisticRegression(max_iter=2, warm_start=True), None, "classification"),
        (lambda: SGDClassifier(**ONE_PASS), ROWS[:, 0] > 0, "classification"),
        (lambda: SGDRegressor(**ONE_PASS, fit_intercept=False), ROWS[:, 0], "regression"),
    ],
)
def test_a_linear_model_trains_by_its_own_fit(build, y, task):
    network, weights, records = last_round(spec_of(build, y=y, task=task))
    x, y, right = records.features().astype(float), records.targets().ravel(), build()
    right.fit(x, y).fit(x, y)
    scores = getattr(right, "decision_function", right.predict)(x).reshape(len(x), -1)
    logits = network.logits(weights, records)[:, -scores.shape[1] :]
    np.testing.assert_allclose(logits, scores, rtol=1e-3, atol=1e-3)
    sent = by_position(numbered([right.coef_, right.intercept_]), network.load(weights))
    torch.testing.assert_close(network.layout.pack(sent), weights, rtol=1e-3, atol=1e-3)


ONE_PASS = {"max_iter": 1, "tol": None, "shuffle": False, "warm_start": True}


@pytest.mark.parametrize("kind", [RandomForestClassifier, PoissonRegressor])
def test_a_federation_of_other_estimators_is_pointed_to_the_finished_model(kind):
    (fault,) = faults_of(spec_of(kind()))
    assert "only the finished model" in fault
    assert "fedaudit model" in fault


def convolutional(input_shape, num_classes):
    import keras
    from keras import layers

    inputs = keras.Input(input_shape)
    x = layers.Rescaling(1 / 255)(inputs)
    x = layers.Conv2D(4, (3, 2), strides=2, padding="same", activation="relu")(x)
    x = layers.BatchNormalization()(x) + layers.DepthwiseConv2D(3, padding="same")(x)
    x = layers.GaussianNoise(0.1)(layers.Dropout(0.2)(layers.Flatten()(x)))
    return keras.Model(inputs, layers.Softmax()(layers.Dense(num_classes)(x)))


def recurrent():
    import keras
    from keras import layers

    embedding = layers.Embedding(9, 3, mask_zero=True)
    return keras.Sequential([embedding, layers.GRU(4), layers.Dense(3, activation="softmax")])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "x"),
    [
        (convolutional, RNG.integers(256, size=(60, 9, 8, 3), dtype=np.uint8)),
        (recurrent, RNG.integers(9, size=(60, 5))),
    ],
)
def test_keras_arrays_give_the_answers_that_keras_gives(build, x):
    network, trained, records = last_round(spec_of(build, x))
    assert all(not a.equal(b) for a, b in zip(*views(network, trained), strict=True))
    model = network.load(trained).native()
    model.set_weights([a + RNG.random(a.shape, np.float32) / 9 for a in model.get_weights()])
    weights = network.layout.pack(by_position(numbered(model.get_weights()), network.load(trained)))
    ours = torch.tensor(network.logits(weights, records)).softmax(1)
    np.testing.assert_allclose(ours, model.predict(x[records.rows], verbose=0), atol=1e-5)


def views(network: Network, weights):
    return (network.layout.views(each).values() for each in (weights, network.initial))


def compiled(input_shape, num_classes):
    import keras

    dense = [keras.layers.Dense(64, "relu"), keras.layers.LayerNormalization()]
    dense += [keras.layers.Dropout(0.1), keras.layers.Dense(num_classes, "softmax")]
    model = keras.Sequential([keras.Input(input_shape), *dense])
    model.compile(keras.optimizers.Adam(0.05), "categorical_crossentropy", metrics=["accuracy"])
    return model


@pytest.mark.slow
def test_a_compiled_keras_model_trains_as_it_was_compiled_and_its_leak_is_found():
    tables = spec_of(compiled, RNG.normal(size=(300, 30)), local_epochs=5, batch_size=100)
    (arm,) = audit(tables | {"membership": {"reference_models": 0}}).arms
    assert auc(arm, "loss").low > 0.7


@pytest.mark.slow
def test_a_keras_model_trains_under_dp_sgd():
    private = {"defenses": [{"name": "dp-sgd", "noise_multiplier": 0.0}]}
    arm = plan(spec_of(compiled) | private).arms[1].arm
    records = Records.of(arm.dataset, arm.dataset.train)
    *_, last = simulator = arm.recipe.simulator([records], 0, "cpu")
    assert all(
        not a.equal(b) for a, b in zip(*views(simulator.network, last.after[0]), strict=True)
    )
