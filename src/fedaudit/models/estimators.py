"""Models with `predict_proba` or `predict`, such as scikit-learn's, XGBoost's and LightGBM's."""

from torch import nn

from fedaudit.support.errors import InputError


def is_estimator(value: object) -> bool:
    """Return whether the value answers by `predict_proba` or `predict`, and is no module."""
    predicts = hasattr(value, "predict_proba") or hasattr(value, "predict")
    return predicts and not isinstance(value, type | nn.Module)


def only_finished(estimator: object) -> InputError:
    """Return the error for an estimator that is named as the model of a federation."""
    return InputError.at(
        "model.name",
        f"a {type(estimator).__name__} has no arrays of weights that a federation averages, so "
        "only the finished model can be audited, and not the rounds",
        "Run `fedaudit model FILE.py:FUNCTION SPEC` with a function that returns the fitted model, "
        "or give it a file in XGBoost's or LightGBM's own format",
    )
