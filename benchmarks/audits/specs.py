"""The audits that are timed, as TOML that lacks only its `data.source`."""

from benchmarks.speed.workloads import BATCH_SIZE, LEARNING_RATE, WORKLOADS, Workload

_MEMBERSHIP = """
data.limit = 5000
model = {name = "mlp", hidden = [64]}
federation = {clients = 4, rounds = 15, local_epochs = 5, optimizer = "adam"}
membership = {reference_models = 16, candidates = 4000}
"""

_CLOAK = """
[[defenses]]
name = "augmixcloak"
gate = "exact"
alpha = 0.8
counts = [0, 1]
weights = [0.7, 0.3]
"""

_PARTICIPATION = f"""
model = {{name = "mlp", hidden = [64]}}
participation = {{target = 3, trials = 40}}
defenses = [
  {{name = "metric-privacy", clip_norm = 1.0, noise_multiplier = 1.0}},
  {{name = "central-dp", clip_norm = 1.0, noise_multiplier = 1.0, delta = 1e-5}},
]

[federation]
clients = 4
partition = "table"
counts = {[[40] * 10] * 3 + [[132] * 2 + [17] * 8]}
rounds = 5
local_epochs = 2
optimizer = "sgd"
learning_rate = 0.05
"""

_UNLEARNING = """
model = {name = "mlp", hidden = [64]}
unlearning = {level = "sample", fraction = 0.05, labels = 1, trials = 30}
sweep = {"unlearning.method" = ["sga-ewc", "federaser", "rapid-retrain", "retrain"]}

[federation]
clients = 10
records_per_client = 320
rounds = 12
local_epochs = 2
batch_size = 64
optimizer = "sgd"
learning_rate = 0.05
"""


def _training(workload: Workload) -> str:
    model = workload.model.model_dump(mode="json", exclude_unset=True)
    keys = "\n".join(f"model.{key} = {value!r}" for key, value in model.items())
    return f"""
repeats = 2
{keys}

[federation]
clients = {workload.clients}
records_per_client = {workload.records_per_client}
rounds = 20
local_epochs = {workload.local_epochs}
batch_size = {BATCH_SIZE}
optimizer = "sgd"
learning_rate = {LEARNING_RATE}
"""


SPECS = {
    "membership": _MEMBERSHIP,
    "cloak": _MEMBERSHIP + _CLOAK,
    "participation": _PARTICIPATION,
    "unlearning": _UNLEARNING,
    **{name: _training(workload) for name, workload in WORKLOADS.items()},
}

POLICY = """
[policy]
{limit} = 0.7
"""
