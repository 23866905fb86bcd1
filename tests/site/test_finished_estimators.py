"""Finished models of scikit-learn, XGBoost and LightGBM, against their own answers."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import fedaudit
from fedaudit.federation.records import Records
from fedaudit.jobs.cache import Cache
from fedaudit.models.boosted_trees import read_trees
from fedaudit.site.finished import plan_finished_model
from tests.helpers import auc, command, write_spec

COUNT = 1200
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(COUNT, 6)).round(3), columns=["Blood urea", *"abcde"])
Y = pd.Series(np.where(X["a"] + RNG.normal(size=COUNT) > 0, "sick", "Well"))
MIXED = X.assign(ward=RNG.choice(["North", "south", "ICU 2"], COUNT), b=X["b"].mask(X["c"] > 1))
TRAIN = np.arange(COUNT) < COUNT // 2


def spec_of(inputs=X, labels=Y, **tables):
    table = inputs.assign(label=labels, part=np.where(TRAIN, "train", "test"))
    return {"data": {"source": table, "split": "part"}} | tables


def answers(model, spec, marked=None):
    """The audit's outputs for every record: the model's, or a clone's on the marked records."""
    recipe = plan_finished_model(model, spec, Cache().data_folder).arms[0].arm.recipe
    weights = torch.zeros(COUNT) if marked is None else torch.tensor(marked).float()
    records = Records.of(recipe.dataset, np.arange(COUNT))
    return torch.tensor(recipe.network(0, "cpu").logits(weights, records))


def pipeline():
    columns = make_column_transformer((OneHotEncoder(), ["ward"]), remainder="passthrough")
    return make_pipeline(columns, HistGradientBoostingClassifier(max_iter=3))


@pytest.mark.parametrize(
    ("make", "columns"),
    [
        (pipeline, MIXED.iloc[:, ::-1]),
        (
            lambda: DecisionTreeClassifier(max_depth=3, random_state=0),
            pd.get_dummies(MIXED, drop_first=True),
        ),
    ],
)
def test_the_model_and_its_clones_get_the_columns_that_it_was_fitted_on(make, columns):
    model, other = (make().fit(columns[rows], Y[rows]) for rows in (TRAIN, ~TRAIN))
    for fitted, marked in ((model, None), (other, ~TRAIN)):
        right = fitted.predict_proba(columns)[:, ::-1]  # "Well" sorts first for scikit-learn.
        ours = answers(model, spec_of(MIXED), marked).softmax(1)
        np.testing.assert_allclose(ours, right, atol=2e-3)


def test_an_encoder_gets_its_own_spelling_of_codes_and_gaps():
    codes = pd.DataFrame({"code": RNG.choice(["250.1", "38", "7"], COUNT), "race": "?"})
    codes.loc[::2, "race"] = "Asian"
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression())
    right = model.fit(codes[TRAIN], Y[TRAIN]).predict_proba(codes)[:, ::-1]
    np.testing.assert_allclose(
        answers(model, spec_of(codes.assign(a=X["a"]))).softmax(1), right, 1e-5
    )


def test_gaps_in_an_array_reach_the_model_as_gaps():
    x = MIXED.drop(columns=["ward", "c"]).to_numpy()  # The column c would predict the gaps too.
    model = DecisionTreeClassifier(max_depth=5, random_state=0).fit(x[TRAIN], np.isnan(x[TRAIN, 2]))
    parts = {"train": x[TRAIN], "test": x[~TRAIN]}
    arrays = {f"x_{part}": rows for part, rows in parts.items()}
    arrays |= {f"y_{part}": np.isnan(rows[:, 2]) for part, rows in parts.items()}
    said = answers(model, {"data": {"source": arrays}}).argmax(1)
    assert said.tolist() == np.isnan(x[:, 2]).tolist()


def test_scores_and_predictions_stand_in_for_probabilities():
    machine = SVC().fit(X[TRAIN].to_numpy(), Y[TRAIN] == "Well")
    ours = answers(machine, spec_of(labels=Y == "Well")).diff()[:, 0]
    np.testing.assert_allclose(ours, machine.decision_function(X.to_numpy()), atol=1e-5)
    tree = DecisionTreeRegressor(max_depth=3, random_state=0).fit(X[TRAIN], X["a"][TRAIN] * 9)
    ours = answers(tree, spec_of(labels=X["a"] * 9, task={"name": "regression"}))
    np.testing.assert_allclose(ours[:, 0], tree.predict(X), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["trees.json", "trees.ubj", "trees.txt"])
def test_a_file_of_trees_is_read_and_refitted_with_its_settings(tmp_path, file):
    import lightgbm
    import xgboost

    inputs, labels = MIXED.astype({"ward": "category"}), (Y == "Well") * 1
    settings = {"n_estimators": 9, "max_depth": 4, "learning_rate": 0.5, "n_jobs": 1}

    def fitted(rows):
        if file.endswith("txt"):
            return lightgbm.LGBMClassifier(**settings, verbose=-1).fit(inputs[rows], labels[rows])
        model = xgboost.XGBClassifier(**settings, enable_categorical=True)
        return model.fit(inputs[rows], labels[rows])

    model, path = fitted(TRAIN), tmp_path / file
    getattr(model, "booster_", model).save_model(path)
    for given, right, marked in (
        (path, model, None),
        (model, model, None),
        (path, fitted(~TRAIN), ~TRAIN),
    ):
        ours = answers(given, spec_of(MIXED, labels), marked).softmax(1)
        assert np.abs(ours.numpy() - right.predict_proba(inputs)).mean() < (
            0.03 if marked is not None else 1e-6
        )
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(fedaudit.InputError, match="not a whole model"):
        read_trees(path)


@pytest.mark.slow
def test_a_deep_forest_fails_and_a_small_linear_model_passes():
    spec = spec_of(policy={"max_auc": 0.6, "min_utility": 0.65}, membership={"reference_models": 4})
    spec["policy"]["max_tpr_at_1pct_fpr"] = 0.2
    forest, linear = (
        fedaudit.audit_finished_model(model.fit(X[TRAIN], Y[TRAIN]), spec, workers=1)
        for model in (RandomForestClassifier(30, random_state=0), LogisticRegression())
    )
    assert (forest.verdict, linear.verdict) == ("fail", "pass"), linear.reasons
    assert auc(forest.arms[0], "lira").value > auc(forest.arms[0], "loss").value > 0.7
    assert auc(forest.arms[0], "rmia").low > 0.7


def test_a_function_is_run_and_a_pickle_is_not(tmp_path, capsys):
    spec_of()["data"]["source"].to_csv(tmp_path / "records.csv", index=False)
    tables = {"data": {"source": "records.csv", "split": "part"}, "policy": {"max_auc": 0.55}}
    spec = write_spec(tmp_path / "spec.toml", tables | {"membership": {"reference_models": 0}})
    tree = DecisionTreeClassifier(random_state=0).fit(X[TRAIN], Y[TRAIN])
    (path := tmp_path / "tree.pkl").write_bytes(pickle.dumps(tree))
    code = f"import pickle\ndef load():\n    return pickle.load(open({str(path)!r}, 'rb'))\n"
    (tmp_path / "mine.py").write_text(code)
    options = spec, "--out", tmp_path / "out", "--workers", 1
    status, _, said = command(capsys, "model", path, *options)
    assert (status, "FILE.py:FUNCTION" in said) == (2, True)
    assert command(capsys, "model", tmp_path / "mine.py:load", *options)[0] == 3


def test_an_estimator_that_stays_fitted_gets_no_references():
    frozen = FrozenEstimator(LogisticRegression().fit(X[TRAIN], Y[TRAIN]))
    plan = plan_finished_model(frozen, spec_of(), Cache().data_folder)
    assert plan.spec.attacking.reference_models == 0


@pytest.mark.parametrize(
    ("model", "spec", "words"),
    [
        (LogisticRegression(), spec_of(), "NotFittedError"),
        (LogisticRegression().fit(X, Y), spec_of(X.drop(columns="a")), "the columns a,"),
        (LogisticRegression().fit(X.to_numpy(), Y), spec_of(MIXED), "takes 6 inputs"),
        (LogisticRegression().fit(X, Y + "?"), spec_of(), "the model's classes are"),
    ],
)
def test_an_estimator_that_does_not_fit_the_data_is_refused(model, spec, words):
    with pytest.raises(fedaudit.InputError, match=words):
        plan_finished_model(model, spec, Cache().data_folder)


def test_a_trained_network_is_its_own_architecture_but_no_start_for_references():
    network, spec = torch.nn.Linear(6, 2), spec_of()
    arm = plan_finished_model(network, spec, Cache().data_folder).arms[0].arm
    assert arm.source.weights.tolist() == torch.cat([network.weight.ravel(), network.bias]).tolist()
    with pytest.raises(fedaudit.InputError, match="no reference can start"):
        plan_finished_model(network, spec | {"federation": {}}, Cache().data_folder)
