"""Attacks and a defence that use every attribute which the manual of version 0.1.0 names."""

from dataclasses import replace

import numpy as np
import torch

import fedaudit


class Margin(fedaudit.QueryAttack):
    name = "margin"
    min_references = 2

    def observe(self, view):
        assert view.situation.has_server
        assert all(defense.name == "everywhere" for defense in view.situation.defenses)
        assert view.query(view.population.features()).shape == (len(view.population.labels), 10)
        true = view.answers[np.arange(len(view.answers)), view.candidates.labels]
        return {"margin": true - view.answers.mean(axis=1) + 1e-9 * view.rng.random(len(true))}

    def score(self, evidence):
        is_out = ~evidence.coins
        usual = (evidence.references["margin"] * is_out).sum(axis=0) / is_out.sum(axis=0)
        assert usual.shape == evidence.labels.shape
        return evidence.targets["margin"] - usual


class Lead(fedaudit.RoundAttack):
    name = "lead"
    observer = "server"
    needs_holders_model = True

    def observe(self, view):
        seen = view.seen
        assert seen.number >= 1
        assert seen.before.shape == seen.after.shape
        lead = view.logits(seen.sent[view.holder]) - view.logits(seen.mean_without(view.holder))
        return {"lead": lead[np.arange(len(lead)), view.candidates.labels]}

    def score(self, evidence):
        return evidence.targets["lead"]


class Halve(fedaudit.AggregationHook):
    def before(self, updates):
        updates.notes["halved"] = len(updates.clients)
        return updates.with_deltas(updates.deltas / 2)


def one_step(network, training, task):
    module = network.load(task.start)
    inputs, labels = task.records.tensors(slice(None), network.device)
    optimizer = torch.optim.SGD(module.parameters(), training.learning_rate)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(module(inputs), labels).backward()
    optimizer.step()
    return network.read()


class Everywhere(fedaudit.Defense):
    name = "everywhere"
    reads_records = False

    temperature: float = 1.0

    def in_training(self, training, setup):
        assert len(setup.client_sizes) == setup.federation.clients
        return replace(training, epochs=1, procedure=one_step)

    def in_aggregation(self, setup, rng):
        return Halve()

    def at_query(self, query, host):
        assert len(host.own) == sum(map(len, host.circle))
        assert host.num_classes == 10
        return lambda features: query(features) / self.temperature

    def faults(self, setup):
        return (
            [] if self.temperature > 0 else [fedaudit.Fault("temperature", "it is 0", "Raise it")]
        )

    def caveats(self, setup):
        return ["It is only an example."]
