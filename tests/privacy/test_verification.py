"""A ledger against a recording: every honest way of sending is proven, and no change is."""

import pytest
import torch

from fedaudit.federation.guarantee import HONEST, OBSERVERS
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.site_writer import Masking, SiteWriter
from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.privacy.accounting import Releases, epsilon_of
from fedaudit.privacy.ledger import Ledger, RoundCost
from fedaudit.privacy.ledger_check import verify
from fedaudit.privacy.ledger_format import read_ledger

COST = RoundCost(
    unit="group",
    rounds=None,
    steps=1,
    rate=1.0,
    noise_multiplier=5.0,
    delta=1e-5,
    clip_norm=1.0,
    planned_size=50,
    weight=50,
)
SHARED = COST.model_copy(update={"honest_sites": 3, "sites_in_sum": 4, "noise_in_sum": 5.0})


def epsilon(steps, sites=1):
    return pytest.approx(epsilon_of(Releases(steps), 5.0 * sites**0.5, 1e-5))


class Run:
    """Two rounds of a site that pays for a random step. A test changes one part."""

    def __init__(self, folder, cost=COST):
        self.folder, self.cost, self.ledger = folder, cost, Ledger(folder / "ledger")
        self.rng = torch.Generator().manual_seed(0)
        self.first = {"w": self.noise(20, 20), "b": torch.zeros(20), "count": torch.tensor(3)}
        self.first["frozen"] = torch.zeros(20)

    def noise(self, *shape):
        return 0.1 * torch.randn(shape, generator=self.rng)

    def train(self, start):
        end = start | {name: start[name] + self.noise(*start[name].shape) for name in ("w", "b")}
        self.ledger.pay(self.cost, start, end)
        return end

    def played(self, site=None, released=(), finish=lambda writer: None, **options):
        writer, model = RecordingWriter(self.folder / "recording", **options), self.first
        for number in (1, 2):
            update = site(self, model, number) if site else self.train(model)
            update = update if isinstance(update, Update) else Update("north", update, 50)
            after = model | {"w": model["w"] + self.noise(20, 20)}
            writer.add_round(number, model, after, [update])
            model = after
        finish(writer)
        writer.close()
        return self.verified(released)

    def masked(self, masking, weight=50, times=1, kind=torch.float32, colluders=0, rounds=2):
        writer, model = (
            SiteWriter(self.folder / "recording", "other", "1", "north", 4, rounds),
            self.first,
        )
        for number in (1, 2):
            end = model
            for _ in range(times):
                end = self.train(end)
            end = end | {"w": end["w"].to(kind).float()}
            writer.add_training(number, model, Update("north", end, weight), masking)
            model = model | {"w": model["w"] + self.noise(20, 20)}
        return self.verified(colluders=colluders)

    def verified(self, released=(), **options):
        recording = Recording.open(self.folder / "recording")
        return verify(read_ledger(self.ledger.path).entries, recording, 0, released, **options)


FORMS = {
    "model": lambda new, old: new,
    "double": lambda new, old: new.double(),
    "half": lambda new, old: new.half(),
    "bfloat16, stored wide": lambda new, old: new.bfloat16().float(),
    "difference": lambda new, old: new - old,
    "negated difference": lambda new, old: old - new,
    "difference in double": lambda new, old: new.double() - old.double(),
    "narrowed difference": lambda new, old: (new - old).half(),
    "difference of narrowed": lambda new, old: new.bfloat16() - old.bfloat16(),
    "difference added back": lambda new, old: old + (new - old),
}


def in_form(form, change=lambda sent: None):
    def site(run, model, number):
        sent = {
            name: FORMS[form](new, model[name]).clone() for name, new in run.train(model).items()
        }
        change(sent) if number == 2 else None
        return sent

    return site


@pytest.mark.parametrize("form", FORMS)
def test_an_update_is_known_in_every_form_and_not_with_one_weight_nudged(tmp_path, form):
    (claim,) = Run(tmp_path / "honest").played(in_form(form)).guarantees
    assert (claim.epsilon, claim.unit, claim.observers) == (epsilon(2), "group", OBSERVERS)

    def nudge(sent):
        sent["w"][3, 4] *= 1 + 2 * max(torch.finfo(sent["w"].dtype).eps, 1e-6)

    (fault,) = Run(tmp_path / "nudged").played(in_form(form, nudge)).faults
    assert "did not pay for the update of round 2" in fault


def test_a_server_may_send_more_digits_than_the_model_holds(tmp_path):
    run = Run(tmp_path)
    run.first = {name: array.double() * (1 + 1e-9) for name, array in run.first.items()}

    def site(run, model, number):
        new = run.train({name: array.float() for name, array in model.items()})
        return {name: new[name] - model[name] for name in ("w", "b")}

    assert run.played(site).guarantees


def resending(run, model, number):
    run.kept = run.train(model) if number == 1 else run.kept
    return run.kept


@pytest.mark.parametrize(
    ("site", "named"),
    [
        (lambda run, model, n: run.train(model) if n == 1 else model, "update of round 2"),
        (resending, "update of round 2"),
        (lambda run, model, n: run.train(model) | {"w": model["w"]}, "rounds 1, 2"),
        (lambda run, model, n: run.train(model) | {"count": torch.tensor(47)}, "did not pay"),
        (lambda run, model, n: run.train(model | {"w": model["w"] * 1.001}), "did not start"),
        (lambda run, model, n: run.train(model | {"b": torch.ones(20)}), "rounds 1, 2 did not"),
        (lambda run, model, n: run.train(model) | {"mean": torch.ones(5)}, "also sent mean"),
        (lambda run, m, n: Update("north", run.train(m), 50, extras={"loss": 0.3}), "sent loss"),
        (lambda run, model, n: Update("north", run.train(model), 50 + n), "weight"),
    ],
)
def test_anything_unpaid_voids_the_proof_and_is_named(tmp_path, site, named):
    found = Run(tmp_path).played(site)
    assert not found.guarantees
    assert named in found.faults[0]


@pytest.mark.parametrize(("moves", "holds"), [(False, True), (True, False)])
def test_a_layer_that_never_travels_must_stay_as_it_was(tmp_path, moves, holds):
    def site(run, model, number):
        trained = run.train(model | {"backbone": torch.full([7], 1.0 + moves * number)})
        return {name: trained[name] for name in model}

    assert bool(Run(tmp_path).played(site).guarantees) == holds


def test_rounds_that_were_paid_and_never_sent_still_count(tmp_path):
    def site(run, model, number):
        run.train(model)  # Killed before it could send.
        return run.train(run.train(model))

    assert Run(tmp_path).played(site).guarantees[0].epsilon == epsilon(6)


def test_a_listed_metric_is_stated_as_outside_the_guarantee(tmp_path):
    def evaluate(writer):
        writer.add_extras("north", "evaluate", {"loss": 0.5})

    assert "loss (evaluate" in Run(tmp_path / "unlisted").played(finish=evaluate).faults[0]
    (claim,) = Run(tmp_path / "listed").played(released=["eval_loss"], finish=evaluate).guarantees
    assert any("loss (evaluate" in assumption for assumption in claim.assumptions)


@pytest.mark.parametrize("options", [{"every": 2}, {"global_only": True}])
def test_a_recording_that_lacks_updates_proves_nothing(tmp_path, options):
    assert "the recording" in Run(tmp_path).played(**options).faults[0]


@pytest.mark.parametrize(
    ("masking", "options", "sites"),
    [
        (Masking(4, 8.0, 1e-4), {}, 3),
        (Masking(3, 8.0, 1e-4), {}, 2),
        (None, {}, 1),
        (Masking(4, 0.1, 1e-4), {}, 1),
        (Masking(4, 8.0, 0.2), {}, 1),
        (Masking(4, 8.0, 1e-4), {"weight": 120}, 1),
        (Masking(4, 8.0, 1e-4), {"times": 2}, 1),
        (Masking(4, 8.0, 1e-4), {"colluders": 2}, 2),
    ],
)
def test_shared_noise_counts_only_as_far_as_the_recording_shows_it(
    tmp_path, masking, options, sites
):
    claims = Run(tmp_path, SHARED).masked(masking, **options).guarantees
    steps = 2 * options.get("times", 1)
    assert claims[0].epsilon == epsilon(steps, sites)
    assert claims[0].observers == (HONEST if sites > 1 else OBSERVERS)
    assert (claims[-1].epsilon, claims[-1].observers) == (epsilon(steps), OBSERVERS)


@pytest.mark.parametrize("form", ["model", "difference"])
@pytest.mark.parametrize("is_paid", [True, False])
def test_a_model_that_goes_to_other_sites_must_be_one_that_was_paid_for(tmp_path, form, is_paid):
    trained = {}

    def site(run, model, number):
        trained.update(run.train(model))
        sent = {name: FORMS[form](new, model[name]) for name, new in trained.items()}
        return Update("north", sent, 50, form=form)

    def evaluate_across_sites(writer):
        best = trained if is_paid else trained | {"b": trained["b"] + 1e-3}
        writer.add_site_model("north", "submit_model", best)
        writer.add_sent_out("evaluate", best, ["north", "south"])

    found = Run(tmp_path).played(site, ["submit_model"], evaluate_across_sites)
    assert bool(found.guarantees) == is_paid
    assert is_paid or "submit_model" in found.faults[0]


@pytest.mark.parametrize(("kind", "sites"), [(torch.float32, 3), (torch.bfloat16, 1)])
def test_a_narrow_type_rounds_a_small_share_of_the_noise_away(tmp_path, kind, sites):
    run = Run(tmp_path, SHARED.model_copy(update={"noise_in_sum": 0.05}))
    found = run.masked(Masking(4, 8.0, 1e-4), kind=kind)
    assert found.guarantees[0].epsilon == epsilon(2, sites)
    assert found.noise_in_sum == ((0.05, 0.05) if sites > 1 else None)


@pytest.mark.parametrize(
    ("in_ledger", "in_recording", "is_over"), [(2, None, True), (9, 2, True), (9, 9, False)]
)
def test_a_run_is_over_only_once_no_round_can_follow(tmp_path, in_ledger, in_recording, is_over):
    run = Run(tmp_path, COST.model_copy(update={"rounds": in_ledger}))
    assert run.masked(None, rounds=in_recording).is_over == is_over


def test_a_recording_that_begins_late_proves_nothing(tmp_path):
    run = Run(tmp_path)
    with RecordingWriter(tmp_path / "recording") as writer:
        end = run.train(run.first)
        writer.add_round(5, run.first, end, [Update("north", end, 50)])
    assert "lacks 4 rounds" in run.verified().faults[0]


def test_an_encoding_from_the_records_voids_the_ledger_whatever_the_spec_says_now(tmp_path):
    run = Run(tmp_path, COST.model_copy(update={"encoding_is_fitted": True}))
    assert "their own encoding" in run.played().faults[0]
