"""One run, recorded as other apps and other recorders would have it."""

import pytest

from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.site_writer import Masking, SiteWriter
from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.site.merge import merge
from tests.helpers import auc
from tests.site.sites import LOOSE, NAMES, audit_at, site_spec, train, verdicts


@pytest.fixture(scope="module")
def run(tmp_path_factory, records):
    """The recording's folder, and each round's number, start, result and the sites' models."""
    recording = Recording.open(train(tmp_path_factory.mktemp("run"), records, steps=20))
    read = recording.folder.read_model
    return recording.folder.root, [
        (e.number, read(e.before), read(e.after), [read(update.model) for update in e.updates])
        for e in recording.entries
    ]


@pytest.fixture(scope="module")
def spec(tmp_path_factory, records):
    return site_spec(tmp_path_factory.mktemp("site"), records["north"], policy=LOOSE)


@pytest.fixture(scope="module")
def plain(run, spec):
    return audit_at(run[0], spec).result.audit


def rewritten(folder, rounds, update):
    with RecordingWriter(folder) as writer:
        for number, before, after, models in rounds:
            updates = [update(name, own, before) for name, own in zip(NAMES, models, strict=True)]
            writer.add_round(number, before, after, updates)
    return folder


def recorded_by_site(folder, rounds, site=0, sites=3, secure=False):
    for number, before, _, models in rounds:
        writer = SiteWriter(folder, "flower", "1", NAMES[site], sites, len(rounds))
        update = Update(NAMES[site], models[site], 150)
        writer.add_training(number, before, update, Masking(2, 8.0, 1e-6) if secure else None)
    writer.add_global_model(len(rounds), rounds[-1][2])
    return folder


def test_differences_with_fractional_weights_give_the_figures_of_whole_models(
    tmp_path, run, spec, plain
):
    def update(name, own, before):
        return Update(name, {key: own[key] - before[key] for key in own}, 0.2)

    arm = audit_at(rewritten(tmp_path, run[1], update), spec).result.audit
    assert (arm.gaps, arm.warnings, verdicts(arm)) == (plain.gaps, plain.warnings, verdicts(plain))
    for found, expected in zip(arm.findings, plain.findings, strict=True):
        for name, figure in expected.metrics.items():
            assert found.metrics[name].value == pytest.approx(figure.value, abs=0.01)


def test_arrays_beside_the_model_keep_the_server_from_a_pass(tmp_path, run, spec):
    folder = rewritten(
        tmp_path, run[1], lambda name, own, _: Update(name, own, 150, extras={"variates": own})
    )
    assert audit_at(folder, spec).result.audit.failed("nothing-else-sent")


@pytest.mark.slow
@pytest.mark.parametrize(("events", "is_barred"), [(20, False), (400, True)])
def test_a_value_of_each_record_in_a_message_of_its_own_bars_a_pass(
    tmp_path, run, spec, events, is_barred
):
    with RecordingWriter(tmp_path) as writer:
        for number, before, after, models in run[1]:
            updates = [Update(name, own, 150) for name, own in zip(NAMES, models, strict=True)]
            writer.add_round(number, before, after, updates)
        for _ in range(events):
            writer.add_extras(NAMES[0], "log", {"loss": 0.5})
    assert audit_at(tmp_path, spec).result.audit.failed("nothing-else-sent") == is_barred


def test_a_part_of_the_model_is_attacked_and_the_rest_keeps_it_from_a_pass(tmp_path, run, spec):
    def update(name, own, _):
        return Update(name, {key: own[key] for key in own if key.startswith("0.")}, 150)

    arm = audit_at(rewritten(tmp_path, run[1], update), spec).result.audit
    assert auc(arm, "unmixing", "server").low > 0.5
    assert any("never send 2.bias" in gap for gap in arm.gaps)
    assert "pass" not in verdicts(arm).values()


@pytest.mark.parametrize("as_difference", [False, True])
def test_a_site_that_gets_its_own_model_back_credits_the_participant(
    tmp_path, run, spec, as_difference
):
    _, before, _, (own, *_) = run[1][0]
    sent = {key: own[key] - before[key] for key in own} if as_difference else own
    folder = recorded_by_site(tmp_path, [(1, before, own, [sent])])
    findings = audit_at(folder, spec).result.audit.findings
    assert [f.observer for f in findings if f.attack == "unmixing"] == ["participant"]


def test_a_sites_own_recording_finds_what_the_servers_does(tmp_path, run, spec, plain):
    result = audit_at(recorded_by_site(tmp_path / "north", run[1]), spec).result
    expected = auc(plain, "unmixing", "server")
    assert expected.low > 0.5
    assert auc(result.audit, "unmixing", "server").value == pytest.approx(expected.value, abs=0.005)
    assert verdicts(result.audit)["server"] != "pass"

    south = audit_at(
        recorded_by_site(tmp_path / "south", run[1][1:3], site=1), spec, "south"
    ).result
    assert any("last global model that the site received" in gap for gap in south.audit.gaps)
    merged = merge({tmp_path / "a": result, tmp_path / "b": south})
    assert "no result from 1 more site" in " ".join([*merged.reasons, *merged.warnings])


@pytest.mark.parametrize("sites", [3, 2])
def test_behind_secure_aggregation_the_server_is_credited_with_no_update(
    tmp_path, run, spec, sites
):
    arm = audit_at(recorded_by_site(tmp_path, run[1], sites=sites, secure=True), spec).result.audit
    assert [f.observer for f in arm.findings if f.attack == "unmixing"] == ["participant"]
    assert not [f for f in arm.findings if f.observer == "server" and f.metrics]
    assert any("secure aggregation" in gap for gap in arm.gaps)
