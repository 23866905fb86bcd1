"""For each check, a change that makes the passing case break it."""

import numpy as np
import pandas as pd
import torch

from fedaudit.data import versions
from fedaudit.federation.guarantee import HONEST, Guarantee
from fedaudit.federation.recording.folder import Folder
from fedaudit.federation.recording.writer import Update
from fedaudit.jobs.runner import Runner
from fedaudit.privacy.ledger import Ledger
from fedaudit.questions.reconstruction.jobs import AttackJob, RehearsalJob
from fedaudit.sources.recorded.claims import ClaimCheck
from fedaudit.sources.scoring import ScoreJob
from tests.checks.case import WIDTH, shuffled, trained
from tests.site.sites import mean, site_records
from tests.tasks.test_text import WORDS, save_small_gpt

PLANTS = {}
FORGETTING = {"trials": 4, "level": "class"}


def plant(check):
    return lambda change: PLANTS.setdefault(check, change)


def changing_outputs(patch, change):
    """Let `change(job, output)` alter a copy of what each job gave, as a broken attack would."""
    run = Runner.run

    def changed(runner, jobs):
        jobs = list(jobs)
        outputs = run(runner, jobs)
        copies = {
            job: {name: np.array(outputs[job][name]) for name in outputs[job]} for job in jobs
        }
        for job, output in copies.items():
            change(job, output)
        return copies

    patch.setattr(Runner, "run", changed)


def changing_scores(patch, change):
    """Let `change(job, scores, members)` alter the membership scores of each position."""

    def change_output(job, output):
        if isinstance(job, ScoreJob):
            target = getattr(job.targets[0], "training", job.targets[0])
            for at, position in enumerate(job.assignment.positions):
                members = target.mask[position.select(target.candidate_set.holders)]
                change(target, output[f"{at}/scores"], members)

    changing_outputs(patch, change_output)


def is_planted(target):
    return target.recipe.model.settings.name == "mlp"


def with_nan(state):
    return {name: array * np.nan for name, array in state.items()}


@plant("training-converged")
def _(case, patch):
    if case.source == "recording":
        case.received = with_nan
    else:
        case.tables["federation"] |= {"optimizer": "sgd", "learning_rate": 1e30}


@plant("beats-guessing")
def _(case, patch):
    for own in case.records.values():
        own["y_train"], own["y_test"] = shuffled(own["y_train"]), shuffled(own["y_test"])


@plant("expected-utility")
def _(case, patch):
    case.tables["policy"]["min_utility"] = 0.999


@plant("untrained-start")
def _(case, patch):
    case.records = site_records(mislabelled=1)
    case.start = trained(case.start, case.north, 300)
    if case.source != "recording":
        case.tables["model"]["weights"] = case.save("start.pt", case.start)


@plant("one-prediction")
def _(case, patch):
    case.model_code = f"""
from torch import nn

class TwoHeads(nn.Sequential):
    def forward(self, inputs):
        logits = super().forward(inputs)
        return logits, 2 * logits

def build(input_shape, num_classes):
    return TwoHeads(nn.Linear(64, {WIDTH}), nn.ReLU(), nn.Linear({WIDTH}, num_classes))
"""


@plant("own-inputs")
def _(case, patch):
    rng = np.random.default_rng(0)
    codes = [f"Q{row}" if row % 3 == 0 else "E11" for row in range(300)]
    table = pd.DataFrame({"age": rng.normal(size=300), "icd": codes})
    case.folder.mkdir(parents=True)
    table.assign(label=(table.age > 0) * 1).to_csv(case.folder / "stays.csv", index=False)
    case.tables |= {"data": {"source": "stays.csv"}, "model": {"hidden": [WIDTH]}}
    case.tables["defenses"] = [{"name": "dp-sgd", "epsilon": 50.0}]
    case.tables["epsilon_audit"] = {"records": 0, "gradients": 0}


@plant("whole-people")
def _(case, patch):
    case.north["patient_train"], case.north["patient_test"] = np.arange(300).reshape(2, -1) // 2


@plant("labels-are-classes")
def _(case, patch):
    age = np.random.default_rng(0).normal(size=300)
    case.folder.mkdir(parents=True)
    table = pd.DataFrame({"age": age, "days": np.rint(5 + age).astype(int)})
    table.to_csv(case.folder / "stays.csv", index=False)
    case.tables |= {"data": {"source": "stays.csv", "label": "days"}, "model": {"hidden": [WIDTH]}}


@plant("no-near-twins")
def _(case, patch):
    case.records = site_records()
    noise = np.random.default_rng(0).normal(0, 0.01, case.north["x_train"].shape)
    case.north["x_test"] = (case.north["x_train"] + noise).astype(np.float32)
    case.north["y_test"] = case.north["y_train"]


@plant("random-split")
def _(case, patch):
    case.north["x_test"] = case.north["x_test"] + np.float32(0.1)


@plant("run-finished")
def _(case, patch):
    case.finish = lambda writer: None


@plant("every-round-recorded")
def _(case, patch):
    case.writer["every"] = 2


@plant("rounds-follow-on")
def _(case, patch):
    case.received = lambda state: {name: 1.01 * array for name, array in state.items()}


@plant("server-view-recorded")
def _(case, patch):
    case.round["secure_aggregation"] = True


@plant("updates-usable")
def _(case, patch):
    calls = iter(range(99))
    case.update = lambda name, own: Update(name, with_nan(own) if next(calls) == 0 else own, 150)


@plant("server-step-declared")
def _(case, patch):
    case.aggregate = lambda before, sent: {
        name: 2 * array - before[name] for name, array in mean(before, sent).items()
    }


@plant("trained-arrays-sent")
def _(case, patch):
    case.update = lambda name, own: Update(name, {k: own[k] for k in own if k[0] == "0"}, 150)


@plant("local-arrays-kept")
def _(case, patch):
    case.tables["model"]["weights"] = case.save("own.pt", trained(case.start, case.north))
    case.tables["federation"]["local_layers"] = ["0"]


@plant("models-untampered")
def _(case, patch):
    case.start = case.start | {"0.weight": torch.full((WIDTH, 64), 0.01)}


@plant("spec-fits")
def _(case, patch):
    case.tables["federation"]["learning_rate"] /= 5


@plant("fit-tested")
def _(case, patch):
    case.writer["global_only"] = True


@plant("only-members-listed")
def _(case, patch):
    case.update = lambda name, own: Update(name, own, 100)


@plant("all-members-listed")
def _(case, patch):
    case.update = lambda name, own: Update(name, own, 200)


@plant("members-learnt")
def _(case, patch):
    case.listed = case.north | {k: (case.north[k] + 1) % 10 for k in ("y_train", "y_test")}


@plant("ledger-borne-out")
def _(case, patch):
    case.folder.mkdir(parents=True)
    Ledger(case.folder / "north.ledger")
    case.tables["site"] = {"ledger": "north.ledger"}


@plant("question-testable")
def _(case, patch):
    case.tables["participation"] = {}


@plant("attacks-finished")
def _(case, patch):
    case.tables["membership"]["skip"] = ["loss"]


@plant("limits-measured")
def _(case, patch):
    case.tables["membership"]["reference_models"] = 0
    case.tables["policy"]["max_auc_most_exposed"] = 0.99


@plant("colluders-seen")
def _(case, patch):
    case.writer["sites"], case.is_shared = [*case.records, "east"], True
    case.tables["federation"] |= {"clients": 4, "colluders": 2}


@plant("positive-control")
def _(case, patch):
    def blind(target, scores, members):
        if is_planted(target):
            scores[:] = 0

    changing_scores(patch, blind)


@plant("negative-control")
def _(case, patch):
    def cheat(target, scores, members):
        if not is_planted(target):
            scores[-1] = members

    changing_scores(patch, cheat)


@plant("every-client-judged")
def _(case, patch):
    case.tables["federation"] |= {"rounds": 1, "client_fraction": 0.5}


@plant("every-value-asked")
def _(case, patch):
    patch.setattr(versions, "MOST_VERSIONS", 4)
    case.tables["attribute"] = {"columns": ["label"]}


@plant("whole-update-read")
def _(case, patch):
    case.start = case.start | {"bank": torch.zeros(64)}
    case.model_code = f"""
import torch
from torch import nn

class Banked(nn.Sequential):
    def forward(self, inputs):
        if self.training:
            self.bank.copy_(inputs[0])
        return super().forward(inputs)

def build(input_shape, num_classes):
    model = Banked(nn.Linear(64, {WIDTH}), nn.ReLU(), nn.Linear({WIDTH}, num_classes))
    model.register_buffer("bank", torch.zeros(64))
    return model
"""


def changing_guesses(case, patch, change):
    """Ask about reconstruction, and let `change(output, members)` alter each attack's result."""

    def change_output(job, output):
        if isinstance(job, AttackJob) and "ratio" in output:
            change(output, job.target.mask[output["at"]])

    case.tables["reconstruction"] = {"steps": 1, "guesses": 2}
    case.tables["policy"]["max_rebuilt"] = 0.99
    case.tables["model"]["weights"] = case.save("start.pt", case.start)
    changing_outputs(patch, change_output)


@plant("reconstruction-works")
def _(case, patch):
    """The case trains with Adam, and no rehearsal rebuilds anything."""

    def miss(job, output):
        if isinstance(job, RehearsalJob):
            output["ratios"][:] = 1

    changing_guesses(case, patch, lambda output, members: None)
    changing_outputs(patch, miss)


@plant("colluders-seen")
def _(case, patch):
    """A share holds no other site's update, and two of four sites collude."""
    patch.setattr("tests.checks.case.NAMES", (*case.records, "east"))
    case.records["east"], case.is_shared = case.records["south"], True
    case.tables["federation"] |= {"clients": 4, "colluders": 2}


@plant("guesses-discriminate")
def _(case, patch):
    changing_guesses(case, patch, lambda output, members: output["ratio"].fill(0.5))


@plant("rare-tokens-kept")
def _(case, patch):
    def read_tokens(output, members):
        output["quality/rare_tokens"] = 1.0 * members

    changing_guesses(case, patch, read_tokens)


@plant("secrets-kept")
def _(case, patch):
    save_small_gpt(case.folder / "gpt")
    rng = np.random.default_rng(0)
    notes = [" ".join(rng.choice(WORDS[10:], rng.integers(6, 12))) for _ in range(30)]
    pd.DataFrame({"note": notes}).to_csv(case.folder / "notes.csv", index=False)
    case.tables |= {
        "task": {"name": "language-model", "secrets": 1},
        "data": {"source": "notes.csv", "text": "note", "max_tokens": 12},
        "model": {"name": f"hf:{case.folder / 'gpt'}"},
        "federation": {"clients": 1, "rounds": 2, "local_epochs": 40, "learning_rate": 0.01},
        "membership": {"reference_models": 0},
    }


@plant("best-placed-attacker")
def _(case, patch):
    case.tables["federation"] |= {"topology": "ring", "clients": 5, "records_per_client": 20}
    case.tables["participation"] = {
        "trials": 10,
        "calibration_trials": 10,
        "target": 0,
        "attacker": 2,
    }
    del case.tables["membership"], case.tables["policy"]["max_tpr_at_1pct_fpr"]


@plant("site-not-given-away")
def _(case, patch):
    case.tables["federation"] |= {"topology": "ring", "clients": 4}
    case.tables["participation"] = {"trials": 10, "calibration_trials": 10, "stand_in": False}
    del case.tables["membership"], case.tables["policy"]["max_tpr_at_1pct_fpr"]


@plant("requests-testable")
def _(case, patch):
    if case.source == "recording":
        case.round["unlearning"] = "north"
    else:
        case.tables["unlearning"] = FORGETTING
        case.tables["policy"]["max_asr_over_prior"] = 0.95


@plant("unlearning-worked")
def _(case, patch):
    case.tables["unlearning"] = FORGETTING | {"learning_rate": 1e20}
    case.tables["policy"]["max_asr_over_prior"] = 0.5


@plant("records-forgotten")
def _(case, patch):
    case.records = site_records(mislabelled=1)
    case.tables["federation"] |= {"local_epochs": 100}
    del case.tables["membership"], case.tables["policy"]["max_auc"]
    case.tables["policy"].pop("max_tpr_at_1pct_fpr")
    case.tables["unlearning"] = {"trials": 12, "learning_rate": 1e-6}
    case.tables["policy"]["max_asr_over_prior"] = 0.9


@plant("references-suffice")
def _(case, patch):
    """A leak of 0.65 is within the limit of 0.99, and one four times as large is not."""

    def leak(target, scores, members):
        if not is_planted(target):
            scores[0] = np.random.default_rng(0).normal(size=len(members)) + 0.8 * members

    case.received = lambda state: {name: 1.01 * array for name, array in state.items()}
    changing_scores(patch, leak)


@plant("participant-view-recorded")
def _(case, patch):
    case.writer["every"], case.is_shared = 2, True


@plant("nothing-else-sent")
def _(case, patch):
    rows = case.north["x_train"].ravel().tolist()
    case.update = lambda name, own: Update(name, own, 150, extras={"rows": rows})


@plant("every-message-recorded")
def _(case, patch):
    def forget_the_extras(path):
        folder = Folder(path)
        folder.write_manifest(folder.read_manifest().model_copy(update={"extras": None}))

    case.after_recording = forget_the_extras


@plant("only-the-model-sent-out")
def _(case, patch):
    def finish(writer):
        writer.add_extras(None, "train", {"prototypes": np.ones(99)})
        writer.close()

    case.finish = finish


@plant("passed-models-read")
def _(case, patch):
    def finish(writer):
        for steps in (1, 2):
            writer.add_site_model("north", "submit_model", trained(case.start, case.north, steps))
        writer.close()

    case.finish = finish


@plant("no-metrics-sent")
def _(case, patch):
    case.update = lambda name, own: Update(name, own, 150, extras={"loss": 0.5})


@plant("strong-references")
def _(case, patch):
    """The case has only two."""


@plant("rounds-audited")
def _(case, patch):
    """A finished model has none."""


@plant("sample-size")
def _(case, patch):
    case.tables["policy"]["max_auc"] = 0.52


@plant("every-question-judged")
def _(case, patch):
    case.tables["reconstruction"] = {"steps": 1}
    case.tables["policy"] |= {"max_auc": 1, "max_rebuilt": 0.99}


@plant("small-epsilon")
def _(case, patch):
    if case.source == "simulation":
        case.tables["defenses"] = [{"name": "dp-sgd", "epsilon": 50.0}]
        case.tables["epsilon_audit"] = {"records": 0, "gradients": 0}
    else:
        weak = Guarantee(50.0, 1e-5, "client", "replace", HONEST)
        patch.setattr(ClaimCheck, "guarantee", lambda check: weak)


@plant("defense-meets-everyone")
def _(case, patch):
    case.tables["defenses"] = [{"name": "confidence-clipping"}]


@plant("own-loop-audited")
def _(case, patch):
    case.folder.mkdir(parents=True)
    (case.folder / "loop.py").write_text(
        "def train(model, dataset, context):\n"
        "    for array in model.parameters():\n"
        "        array.data += 0.01 * sum(float(x.sum()) for x, _ in dataset) / len(dataset)\n"
    )
    case.tables["federation"]["train"] = "loop.py:train"
    case.tables["defenses"] = [{"name": "dp-sgd", "epsilon": 5.0}]
    case.tables["epsilon_audit"] = {"records": 0, "gradients": 0}


@plant("large-secure-sum")
def _(case, patch):
    case.round["secure_aggregation"] = True
    case.tables["federation"]["secure_aggregation"] = True


@plant("no-local-layers")
def _(case, patch):
    PLANTS["local-arrays-kept"](case, patch)
