"""A program that was written against version 0.1.0, and runs there. Never change it."""

import copy
import pickle
from pathlib import Path

import numpy as np
import torch

import fedaudit

spec = fedaudit.load_spec(Path(__file__).with_name("audit.toml"))
assert (spec.membership.reference_models, spec.policy.max_auc, spec.unlearning) == (2, 0.52, None)
assert pickle.loads(pickle.dumps(spec)) == copy.deepcopy(spec) == spec

report = fedaudit.run(spec, out="report", workers=1)
plain, defended = report.arms
assert (report.verdict, plain.decides, defended.defense) == ("fail", True, "everywhere")
assert defended.accuracy.value < 0.6 < plain.accuracy.low
assert "It is only an example." in defended.warnings
found = {finding.attack: finding for finding in plain.findings}
assert (found["margin"].observer, found["lead"].observer) == ("outsider", "server")
assert found["lead"].metrics["auc"].low > 0.5
assert {"attack", "metric", "scope", "value", "low", "high"} <= set(report.to_frame().columns)
assert fedaudit.Report.read("report").to_json() == report.to_json()
assert "lead" in report.to_html()

try:
    fedaudit.load_spec({"data": {"source": "digits"}, "policy": {"max_auc": 0.4}})
except fedaudit.InputError as error:
    refused = [fault.place for fault in error.faults]
assert refused == ["policy.max_auc"]

assert fedaudit.evaluate_scores([0.9, 0.8, 0.3, 0.1], members=[1, 0, 1, 0]).auc.value == 0.75
evidence = fedaudit.Evidence(targets={}, references={}, coins=np.ones((1, 2)), labels=np.zeros(2))
assert evidence.coins.all()

before = {"weight": torch.zeros(5, 4), "bias": torch.zeros(5)}
after = {"weight": torch.eye(5)[:, 3:4] * torch.ones(4), "bias": torch.zeros(5)}
assert fedaudit.ulia(
    local_before=before, local_after=after, global_before=before, global_after=before
).guess == (3,)

with fedaudit.RecordingWriter("recording") as writer:
    writer.add_round(1, before, after=after, updates=[fedaudit.Update("north", after, count=120)])
assert Path("recording/recording.json").exists()

images = np.random.default_rng(0).random((30, 1, 28, 28), dtype=np.float32)
fedaudit.Cloak.build(images, np.arange(30) % 3, alpha=0.8).save("north.cloak")
assert fedaudit.Cloak.load("north.cloak").fires(images).all()
