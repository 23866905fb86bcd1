"""What an attack is shown: all that its observer sees, and nothing else."""

from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest
import torch

from fedaudit.attacks.attack import QueryAttack, RoundAttack, fitting
from fedaudit.attacks.membership.registry import ATTACKS
from fedaudit.attacks.views import Roster
from fedaudit.defenses.central_dp import CentralDP
from fedaudit.federation.records import Records
from fedaudit.federation.view import FederationProtocol
from fedaudit.questions.federations import federations_of
from fedaudit.sources.observing import AttackerKnowledge, RoundObserver
from fedaudit.sources.positions import assign
from tests.federation.support import simulator
from tests.helpers import plan, tiny_spec

SIZES = (9, 8, 7, 6, 5)
HOLDERS = np.repeat(np.arange(5), SIZES)


def spy(base, observer):
    class Spy(base):
        name = "spy"
        views = []

        def observe(self, view):
            self.views.append(view)
            return {}

        def score(self, evidence):
            raise NotImplementedError

    Spy.observer = observer
    return Spy()


def watch(federation, rounds, attacks):
    protocol = FederationProtocol(federation.settings, len(federation.clients))
    candidates = Records.joined(federation.clients)
    holders = HOLDERS[: len(candidates)]
    chosen = assign(attacks, protocol, holders)
    roster = Roster(candidates, holders, SIZES, federation.training)
    known = AttackerKnowledge(protocol, roster, candidates.take(slice(0)))
    observer = RoundObserver(federation.network, known, chosen)
    for round_ in rounds:
        observer.observe(round_)
    return chosen, observer.signals()


def reachable(value):
    """Every value that attributes and items lead to; for a tensor, its whole storage."""
    if isinstance(value, torch.Tensor):
        yield torch.empty(0).set_(value.untyped_storage())
    elif is_dataclass(value):
        for field in fields(value):
            yield from reachable(getattr(value, field.name))
    elif isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from reachable(item)
    else:
        yield value


@pytest.mark.parametrize(
    ("topology", "visible"),
    [
        ("server", lambda node: {node}),
        ("full", lambda node: set(range(5))),
        ("ring", lambda node: {(node - 1) % 5, node, (node + 1) % 5}),
        ("star", lambda node: {0, node} if node else set(range(5))),
    ],
)
def test_a_participant_reaches_the_models_that_it_receives_and_no_other(topology, visible):
    federation, attack = (
        simulator(SIZES, topology=topology, rounds=1),
        spy(RoundAttack, "participant"),
    )
    (round_,) = rounds = list(federation)
    watch(federation, rounds, [attack])
    assert {view.holder for view in attack.views} == set(range(5))
    for view in attack.views:
        node = view.seen.node
        assert view.holder != node
        values = torch.cat([v for v in reachable(view) if isinstance(v, torch.Tensor)])
        allowed = [round_.sent[c] for c in visible(node)]
        allowed += [
            models[round_.topology.model_of[node]] for models in (round_.before, round_.after)
        ]
        assert set(values.tolist()) == set(torch.cat(allowed).tolist())


def test_a_participants_signals_do_not_depend_on_the_updates_that_only_the_server_sees():
    federation = simulator(SIZES)
    rounds, attacks = list(federation), [a for a in ATTACKS if isinstance(a, RoundAttack)]
    attacks = fitting(attacks, federation.network.factory)
    chosen, signals = watch(federation, rounds, attacks)
    hidden = torch.tensor([0, 0, 1, 1, 1])[:, None]  # The two largest clients are the observers.
    _, altered = watch(federation, [replace(r, sent=r.sent + hidden) for r in rounds], attacks)
    changed = [name for name in signals if (signals[name] != altered[name]).any()]
    found = {
        (w.attack.name, w.observer)
        for w in chosen
        for n in changed
        if n.startswith(w.prefix(0)[:-2])
    }
    assert {observer for _, observer in found} == {"server"}
    assert {"unmixing", "local-trajectory", "update-span"} <= dict(found).keys()


def test_no_view_holds_the_coins_or_the_seed_and_an_outsiders_holds_no_weights():
    outsider, server = spy(QueryAttack, "outsider"), spy(RoundAttack, "server")
    federations = federations_of(plan(tiny_spec(membership={})).arms[0].arm)
    federations = replace(federations, attacks=(outsider, server))
    asking = federations.score_job(federations.assignments[0]).targets[0]
    asking.run([asking.training.run([], "cpu")], "cpu")
    assert outsider.views
    assert server.views
    for value in reachable([outsider.views, server.views]):
        assert not (isinstance(value, np.ndarray) and value.dtype == bool)
        assert not (isinstance(value, int) and value == asking.training.seed)
    assert not any(isinstance(value, torch.Tensor) for value in reachable(outsider.views))
    np.testing.assert_array_equal(outsider.views[0].candidates.rows, federations.candidate_set.rows)


@pytest.mark.parametrize("aggregator", ["fedavg", "fedavgm", "fedyogi"])
def test_of_two_clients_each_recovers_the_others_model_from_the_global_one(aggregator):
    federation = simulator(SIZES[:2], rounds=1, aggregator=aggregator)
    attack = spy(RoundAttack, "participant")
    (round_,) = federation
    watch(federation, [round_], [attack])
    assert len(attack.views) == 2
    for view in attack.views:
        torch.testing.assert_close(view.seen.mean_without(view.seen.node), round_.sent[view.holder])


def test_a_participant_allows_for_the_servers_clipping_and_equal_weights():
    clipping = CentralDP(clip_norm=0.01, noise_multiplier=0)
    federation = simulator(SIZES[:2], rounds=1, defenses=[clipping])
    (round_,), attack = federation, spy(RoundAttack, "participant")
    watch(federation, [round_], [attack])
    assert len(attack.views) == 2
    for view in attack.views:
        update = round_.sent[view.holder] - round_.before[0]
        found = view.seen.mean_without(view.seen.node) - round_.before[0]
        torch.testing.assert_close(found, 0.01 * update / update.norm(), atol=1e-6, rtol=0)


def test_an_attack_keeps_state_for_each_holder_and_reads_arrays_by_layer():
    class TotalBias(RoundAttack):
        name, needs = "total-bias", "updates"

        def observe(self, view):
            arrays = view.seen.arrays(view.seen.sent[view.holder] - view.seen.before)
            view.state["total"] = view.state.get("total", 0) + list(arrays.values())[-1]
            return {}

        def finish(self, view):
            return {"bias": np.tile(view.state["total"], (len(view.candidates), 1))}

        def score(self, evidence):
            raise NotImplementedError

    federation = simulator(SIZES, rounds=3)
    rounds, span = list(federation), federation.network.layout.slots[-1].span
    (chosen,), signals = watch(federation, rounds, [TotalBias()])
    expected = sum((round_.sent - round_.before)[:, span] for round_ in rounds)[HOLDERS]
    assert chosen.observer == "server"
    np.testing.assert_allclose(signals["total-bias/0/bias"], expected, atol=1e-6)
