"""On a GPU, an audit finds what it finds on a processor. Skipped where there is none."""

import numpy as np
import pytest
import torch
from scipy.ndimage import zoom
from sklearn.datasets import load_digits
from torch import nn

import fedaudit
from fedaudit.federation.guarantee import BEYOND_SERVER, Guarantee
from fedaudit.federation.recording.format import Claim
from fedaudit.federation.recording.reader import Recording
from fedaudit.federation.recording.writer import RecordingWriter, Update
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.runner import Runner
from fedaudit.site.audit import audit_site
from fedaudit.site.spec import load_site_spec
from tests.helpers import command, tiny_spec, write_spec
from tests.site.sites import open_site, site_records, site_spec, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

NOISE = {"clip_norm": 1.0, "noise_multiplier": 0.05}
CNN = {"name": "cnn", "channels": [4, 8]}
MEMBERSHIP = {"membership": {"reference_models": 4}}
PARTICIPATION = {"participation": {"target": 0, "trials": 6, "calibration_trials": 4}}
EPSILON = {"epsilon_audit": {"trials": 8, "records": 20}}
STEADY = {"optimizer": "sgd", "learning_rate": 0.05}
"""Adam divides by a gradient's size, and so makes much of a rounding error."""
UNLEARNING_METHODS = ("sga-ewc", "federaser", "rapid-retrain", "retrain")
AGGREGATORS = ("fedavgm", "fedmedian", "fedprox", "fedopt", "fedadam", "fedyogi")
OWN_NETWORK = """\
from torch import nn

def build(input_shape, num_classes):
    stem = nn.Conv2d(1, 4, 5, stride=3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(4)
    return nn.Sequential(*stem, nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, num_classes))
"""

SAME_DRAWS = {
    "adam": {"federation": {"optimizer": "adam", "learning_rate": 0.002}, **MEMBERSHIP},
    "cnn": {"model": CNN | {"normalize": {"mean": 0.3, "std": 0.3}}, **MEMBERSHIP},
    "batch-norm": {"model": CNN | {"norm": "batch"}, **MEMBERSHIP},
    "frozen": {"model": CNN | {"freeze": ["conv1"]}, **MEMBERSHIP},
    "groups": {"data": {"group": "patient"}, **MEMBERSHIP},
    "training-options": {
        "federation": {"augment": ["flip", "crop", "rotate"], "class_weights": "balanced"}
        | {"momentum": 0.5, "client_fraction": 0.7},
        **MEMBERSHIP,
    },
    **{name: {"federation": {"aggregator": name}, **MEMBERSHIP} for name in AGGREGATORS},
    **{name: {"federation": {"topology": name}, **MEMBERSHIP} for name in ("full", "ring", "star")},
    **{
        name: {"defenses": [{"name": name, **NOISE}], **MEMBERSHIP, **PARTICIPATION, **EPSILON}
        for name in ("central-dp", "global-dp", "metric-privacy")
    },
    "adaptive-clipping": {
        "defenses": [{"name": "central-dp", "adaptive": True, **NOISE}],
        **MEMBERSHIP,
    },
    "query-time": {
        "defenses": [{"name": name} for name in ("augmixcloak", "confidence-clipping", "l2")],
        **MEMBERSHIP,
    },
    "tuner": {"defenses": [{"name": "augmixcloak", "tune": True}], **MEMBERSHIP},
    **{
        f"{method}-{kind}": {"model": model, "unlearning": {"method": method, "trials": 4}}
        for method in UNLEARNING_METHODS
        for kind, model in (("mlp", {}), ("cnn", CNN))
    },
    "noisy-unlearning": {
        "defenses": [{"name": "central-dp", **NOISE}],
        "unlearning": {"level": "client", "trials": 3},
    },
}
OTHER_DRAWS = {
    "dropout": {"model": {"dropout": 0.1}, **MEMBERSHIP},
    "bfloat16": {"model": CNN, "federation": {"precision": "bfloat16"}, **MEMBERSHIP},
    "resnet18": {"model": {"name": "resnet18", "hidden": None}, **MEMBERSHIP},
    "vgg16": {"model": {"name": "vgg16"}, **MEMBERSHIP},
    "own-network": {"model": {"name": "net.py:build", "hidden": None}, **MEMBERSHIP},
    "dp-sgd": {"model": CNN, "defenses": [{"name": "dp-sgd", **NOISE}], **MEMBERSHIP, **EPSILON},
    "dp-sgd-unlearning": {"defenses": [{"name": "dp-sgd", **NOISE}], "unlearning": {"trials": 3}},
}


@pytest.fixture
def spec(tmp_path):
    digits, rows = load_digits(), np.arange(300)
    pixels = zoom(digits.images[rows] * 15, (1, 4, 4), order=1).astype(np.uint8)
    np.savez(tmp_path / "digits.npz", x=pixels, y=digits.target[rows], patient=rows // 2)
    (tmp_path / "net.py").write_text(OWN_NETWORK)

    def spec(data=(), federation=(), **tables):
        data, federation = {"source": "digits.npz", **dict(data)}, STEADY | dict(federation)
        made = tiny_spec(data=data, federation=federation, **tables)
        made["model"] = {key: value for key, value in made["model"].items() if value is not None}
        return write_spec(tmp_path / "spec.toml", made)

    return spec


def figures(arms):
    found = {(arm.defense, "accuracy"): arm.accuracy.value for arm in arms}
    for arm in arms:
        for finding in arm.findings:
            name = arm.defense, finding.question, finding.observer, finding.attack, finding.target
            found |= {
                (*name, m): e.value for m, e in finding.metrics.items() if m in ("auc", "asr")
            }
    return found


def allocations():
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


def audited(path, device, cache, workers=1):
    return figures(
        fedaudit.run(path, workers=workers, device=device, cache=path.parent / cache).arms
    )


@pytest.mark.parametrize("case", SAME_DRAWS)
def test_the_figures_are_the_processors(spec, case):
    path, before = spec(**SAME_DRAWS[case]), allocations()
    on_gpu = audited(path, "cuda", "gpu")
    assert allocations() > before
    assert on_gpu == pytest.approx(audited(path, "cpu", "cpu"), abs=0.02)


@pytest.mark.parametrize("case", OTHER_DRAWS)
def test_a_second_run_gives_the_same_figures(spec, case):
    """For dropout and DP-SGD, a GPU draws its own numbers; a deep network magnifies rounding."""
    path = spec(**OTHER_DRAWS[case])
    first = audited(path, "cuda", "first")
    assert len(first) > 5
    assert first == audited(path, "cuda", "second")


def test_workers_that_share_a_gpu_give_the_figures_of_one(spec):
    path = spec(**SAME_DRAWS["cnn"])
    assert audited(path, "cuda", "two", workers=2) == audited(path, "cuda", "one")


def test_check_times_its_trial_there(capsys, spec):
    before = allocations()
    status, out, _ = command(capsys, "check", spec(**MEMBERSHIP), "--device", "cuda")
    assert (status, "Estimated time" in out, allocations() > before) == (0, True, True)


def test_a_model_that_outgrows_the_gpu_is_a_message(capsys, spec, tmp_path):
    path = spec(model={"hidden": [50_000]}, **MEMBERSHIP)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2**25
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        options = "--out", tmp_path / "report", "--device", "cuda", "--workers", 1
        status, _, errors = command(capsys, "run", path, *options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (status, "ran out of the device's memory" in errors) == (1, True)


def test_a_site_finds_what_it_finds_on_a_processor(tmp_path):
    records = site_records()
    guarantee = Guarantee(50.0, 1e-5, "client", "replace", BEYOND_SERVER, ())
    claim = Claim(
        mechanism="central-dp", clip_norm=1, sigma=0.3, largest_weight=1 / 3, guarantee=guarantee
    )
    recording = train(tmp_path / "recording", records, forget=3, claim=claim)
    tables = {"federation": {"local_epochs": 10, **STEADY}, **MEMBERSHIP}
    spec = site_spec(tmp_path, records["north"], **tables)

    def audit(device):
        with Runner(Cache(tmp_path / device), 1, device) as runner:
            place = "cuda:0" if device == "cuda" else device
            return audit_site(
                open_site(recording, spec), load_site_spec(spec), runner, place
            ).result.audit

    on_gpu, on_cpu = audit("cuda"), audit("cpu")
    assert figures([on_gpu]) == pytest.approx(figures([on_cpu]), abs=0.02)
    assert on_gpu.refutations
    assert (on_gpu.verdict, len(on_gpu.refutations)) == (on_cpu.verdict, len(on_cpu.refutations))


def test_a_users_own_tensors_may_be_there(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(1024, 3)).cuda()
    images, labels = torch.rand(12, 1, 32, 32), torch.arange(12) % 3
    cloak = fedaudit.Cloak.build(images.cuda(), labels.cuda())
    assert torch.equal(cloak.wrap(model)(images.cuda()), model(cloak(images).cuda()))

    before = model.state_dict()
    after = {name: array + torch.rand_like(array) for name, array in before.items()}
    here, there = ({name: a.cpu() for name, a in state.items()} for state in (before, after))
    ranking = fedaudit.ulia(before, after, before, after)
    assert ranking.scores == pytest.approx(fedaudit.ulia(here, there, here, there).scores)

    with RecordingWriter(tmp_path / "recording") as writer:
        writer.add_round(1, before, after, [Update("north", after, 12)])
    recording = Recording.open(tmp_path / "recording")
    stored = recording.folder.read_model(recording.latest.model)
    assert all(torch.equal(stored[name], there[name]) for name in there)
