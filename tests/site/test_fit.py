"""A site's spec against its recording."""

import numpy as np
import pytest
import torch

from fedaudit.audit.loading import load_spec
from fedaudit.federation.recording.reader import Recording
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.runner import Runner
from fedaudit.site.recorded_simulation import record_spec
from fedaudit.sources.recorded.fit import fit_of
from tests.helpers import tiny_spec, write_spec
from tests.site.sites import LOOSE, RATE, RIGHT, audit_at, open_site, site_spec, train, verdicts

VARIETIES = [
    {},
    {"model": {"dropout": 0.3}},
    {"federation": {"augment": ["flip", "crop"]}},
    {"federation": {"client_fraction": 0.7, "rounds": 6}},
    {"defenses": [{"name": "dp-sgd", "noise_multiplier": 0.7}]},
    {"federation": {"optimizer": "sgd", "learning_rate": 0.3, "momentum": 0.5}},
    {"federation": {"optimizer": "sgd", "batch_size": 500, "learning_rate": 0.5}},
    {"model": {"norm": "batch"}, "federation": {"optimizer": "adamw", "schedule": "cosine"}},
]


def misfits(site):
    with Runner(Cache(), 1, "cpu") as runner:
        fit = fit_of(site, runner)
    return [] if fit.holds else [fit.detail]


@pytest.mark.slow
def test_of_forty_right_specs_at_most_two_are_turned_away(tmp_path):
    refused = []
    for seed in range(40):
        path = write_spec(tmp_path / "spec.toml", tiny_spec(seed=seed, **VARIETIES[seed % 8]))
        record_spec(load_spec(path), tmp_path / str(seed), Cache().data_folder)
        recording = Recording.open(tmp_path / str(seed))
        name = recording.manifest.sites[recording.entries[-1].updates[0].site]
        refused += misfits(open_site(tmp_path / str(seed), path, name))
    assert len(refused) <= 2, refused


def resplit(own):
    order = np.random.default_rng(0).permutation(300).reshape(2, -1)
    x, y = (np.concatenate([own[f"{a}_train"], own[f"{a}_test"]]) for a in "xy")
    return {
        "x_train": x[order[0]],
        "y_train": y[order[0]],
        "x_test": x[order[1]],
        "y_test": y[order[1]],
    }


def relabelled(own):
    return own | {"y_train": (own["y_train"] + 1) % 10, "y_test": (own["y_test"] + 1) % 10}


@pytest.mark.parametrize(
    ("change", "federation", "advice"),
    [
        (resplit, RIGHT, "list of members"),
        (dict, RIGHT | {"learning_rate": RATE / 3}, "times as long"),
        (dict, RIGHT | {"optimizer": "sgd"}, "optimiser"),
        (relabelled, RIGHT, "does not fit"),
    ],
)
def test_a_wrong_spec_is_told_what_seems_wrong(
    tmp_path, records, overfitted, change, federation, advice
):
    spec = site_spec(tmp_path, change(records["north"]), federation=federation)
    (reason,) = misfits(open_site(overfitted, spec))
    assert advice in reason


@pytest.mark.slow
def test_a_spec_that_does_not_fit_never_passes_and_still_fails(tmp_path, records, overfitted):
    wrong = {"federation": RIGHT | {"local_epochs": 2}, "membership": {"reference_models": 2}}
    loose = site_spec(
        tmp_path / "loose", records["north"], **wrong, policy=LOOSE | {"max_auc": 0.9999}
    )
    assert "pass" not in verdicts(audit_at(overfitted, loose).result.audit).values()
    strict = site_spec(tmp_path / "strict", records["north"], **wrong)
    assert audit_at(overfitted, strict).result.audit.verdict == "fail"


def test_a_recording_with_no_update_cannot_vouch_for_a_spec(tmp_path, records):
    recording = train(tmp_path / "recording", records, steps=2, global_only=True)
    (reason,) = misfits(open_site(recording, site_spec(tmp_path, records["north"])))
    assert "could not be tested" in reason


def test_layers_that_were_sent_cannot_be_called_local(tmp_path, records, overfitted):
    torch.save(Recording.open(overfitted).latest_model(), tmp_path / "final.pt")
    model = {"name": "model.py:build", "weights": "final.pt"}
    sites = [
        open_site(overfitted, site_spec(tmp_path, records["north"], model=model, federation=own))
        for own in (RIGHT, RIGHT | {"local_layers": ["0"]})
    ]
    assert sites[0].model.fingerprint != sites[1].model.fingerprint
    gaps = audit_at(overfitted, tmp_path / "site.toml").result.audit.gaps
    assert any("0.weight, which the site sent" in gap for gap in gaps)


def test_a_percentile_filter_is_named_as_the_cause_and_fits_as_a_defence(tmp_path):
    filtered = [{"name": "percentile-privacy", "percentile": 80, "gamma": 1e-4}]
    path = write_spec(tmp_path / "spec.toml", tiny_spec(defenses=filtered))
    name = record_spec(load_spec(path), tmp_path / "run", Cache().data_folder).manifest.sites[0]
    assert misfits(open_site(tmp_path / "run", path, name)) == []
    (misfit,) = misfits(open_site(tmp_path / "run", write_spec(path, tiny_spec()), name))
    assert "percentile-privacy" in misfit
