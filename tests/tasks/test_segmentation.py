import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, jaccard_score

from fedaudit.federation.plain import augmented_with_masks
from fedaudit.models.unet import UNet
from fedaudit.tasks.segmentation import Segmentation
from tests.data.samples import as_nifti, write
from tests.helpers import auc, audit, command, faults_of, plan

TASK = Segmentation(["background", "head", "tail"])
MONAI = """
def build(input_shape, num_classes):
    from monai.networks.nets import UNet

    channels, *sides = input_shape
    return UNet(len(sides), channels, num_classes, channels=(4, 8), strides=(2,))
"""


@pytest.fixture(params=[(6, 5), (4, 6, 5)], ids=["2-D", "3-D"])
def batch(request):
    """Outputs that are often right, and masks of which one is empty and one lacks a structure."""
    rng = np.random.default_rng(0)
    masks = rng.integers(3, size=(7, *request.param))
    masks[0], masks[1] = 0, masks[1] % 2
    outputs = np.moveaxis(np.eye(3)[masks], -1, 1) + rng.normal(size=(7, 3, *request.param))
    return torch.tensor(outputs, dtype=torch.float32), torch.tensor(masks)


def figure(name, outputs, masks):
    return TASK.utilities[name].measure(TASK.outcomes(outputs, masks).numpy())


@pytest.mark.parametrize(("name", "reference"), [("dice", f1_score), ("iou", jaccard_score)])
def test_the_figures_are_scikit_learns_on_the_pixels(batch, name, reference):
    outputs, masks = batch
    expected = reference(masks.ravel(), outputs.argmax(1).ravel(), labels=[1, 2], average="macro")
    assert figure(name, outputs, masks) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore")
def test_the_loss_and_the_dice_per_record_are_monais(batch):
    from monai.losses import DiceCELoss
    from monai.metrics import DiceMetric

    outputs, masks = batch
    loss = DiceCELoss(False, to_onehot_y=True, softmax=True, smooth_nr=1, smooth_dr=1)
    torch.testing.assert_close(TASK.loss(outputs, masks), loss(outputs, masks[:, None]))
    metric = DiceMetric(include_background=False, num_classes=3)
    metric(outputs.argmax(1, keepdim=True), masks[:, None])
    assert figure("record_dice", outputs, masks) == pytest.approx(metric.aggregate().item())


def test_guessing_stays_below_chance_and_an_answer_that_is_no_number_finds_nothing(batch):
    outputs, masks = batch
    chance = TASK.chance("dice", TASK.outcomes(outputs, masks).numpy())
    guesses = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
    assert figure("dice", guesses, masks) < chance < figure("dice", outputs, masks)
    assert figure("dice", outputs * torch.nan, masks) == 0


def test_an_error_on_an_outline_lowers_both_signals_and_one_elsewhere_only_the_first():
    masks = torch.zeros((3, 8, 8), dtype=torch.int64)
    masks[:, :3, :3] = 1
    outputs = 5 * torch.eye(3)[masks].movedim(-1, 1)
    outputs[1, :, 3, 3] = outputs[2, :, 7, 7] = 0
    right, on_outline, elsewhere = TASK.signal(outputs, masks)
    assert (on_outline < right).all()
    assert elsewhere[0] < right[0]
    assert elsewhere[1] == right[1]


def test_augmentation_moves_an_image_and_its_mask_together():
    masks = torch.zeros((20, 16, 16), dtype=torch.int64)
    masks[:, 3:9, 2:7] = 2
    kinds, rng = ["flip", "crop", "rotate"], np.random.default_rng(0)
    images, moved = augmented_with_masks(masks[:, None] / 2, masks, kinds, rng)
    assert (moved != masks).float().mean() > 0.1
    assert moved.unique().tolist() == [0, 2]
    assert ((images[:, 0] > 0.5) == (moved == 2)).float().mean() > 0.995


@pytest.mark.parametrize("shape", [(1, 13, 9), (3, 1, 1), (2, 2, 7, 5)])
def test_the_unet_answers_in_the_size_of_its_input(shape):
    assert UNet(shape, 3, [2, 4, 4], "group")(torch.ones(2, *shape)).shape == (2, 3, *shape[1:])


@pytest.fixture
def spec(tmp_path):
    """Noise with random masks, which a model can fit only by memorising."""

    def spec(sides=(4, 4), model=None, **federation):
        rng = np.random.default_rng(0)
        shape = (160, *sides)
        np.savez(tmp_path / "d.npz", x=rng.normal(size=shape), y=rng.integers(2, size=shape))
        return {
            "task": {"name": "segmentation"},
            "data": {"source": str(tmp_path / "d.npz")},
            "model": model or {"name": "unet", "channels": [16]},
            "federation": {"clients": 2, "rounds": 2, "local_epochs": 12} | federation,
            "membership": {"reference_models": 2},
            "policy": {"max_auc": 0.6},
        }

    return spec


@pytest.mark.slow
def test_memorised_masks_are_found(spec):
    report = audit(spec(learning_rate=0.01))
    assert auc(report.arms[0], "lira", "outsider").low > 0.7
    assert report.verdict == "fail"


def test_an_untrained_model_gives_no_leak(spec):
    (arm,) = audit(spec(learning_rate=0.0, local_epochs=1)).arms
    assert arm.verdict != "fail"
    assert all(abs(finding.metrics["auc"].value - 0.5) < 0.17 for finding in arm.findings)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sides", [(4, 4), (8, 8, 8)])
def test_a_monai_network_is_an_own_model(tmp_path, spec, sides):
    write(tmp_path, {"net.py": MONAI})
    arm = plan(spec(sides, {"name": f"{tmp_path}/net.py:build"})).arms[0].arm
    assert arm.recipe.model.output_shape == (2, *sides)


def test_a_classifier_and_a_unet_are_refused_for_each_others_tasks(spec):
    assert "unet" in faults_of(spec(model={"name": "cnn"}))[0]
    classifying = {"data": {"source": "digits"}, "model": {"name": "unet"}, "membership": {}}
    assert "segmentation" in faults_of(classifying)[0]


def test_init_recognises_the_decathlons_layout(tmp_path, capsys, monkeypatch):
    volumes = np.random.default_rng(0).integers(3, size=(60, 5, 5, 8), dtype=np.uint8)
    for folder in ("imagesTr", "labelsTr"):
        write(tmp_path / "d" / folder, {f"h_{n}.nii": as_nifti(v) for n, v in enumerate(volumes)})
    monkeypatch.chdir(tmp_path)
    assert "Guessed task: segmentation" in command(capsys, "init", "d")[1]
    arm = plan(tmp_path / "audit.toml").arms[0].arm
    assert (arm.spec.model.name, arm.dataset.targets.shape) == ("unet", (360, 5, 5))


@pytest.mark.parametrize("measure", ["record_losses", "signal", "outcomes"])
def test_pixels_that_are_not_annotated_count_as_if_they_were_cut_off(batch, measure):
    outputs, masks = batch
    marked = torch.cat([masks[..., :3], torch.full_like(masks[..., 3:], 3)], dim=-1)
    expected = getattr(TASK, measure)(outputs[..., :3], masks[..., :3])
    torch.testing.assert_close(getattr(TASK, measure)(outputs, marked), expected)
    assert getattr(TASK, measure)(outputs, masks * 0 + 3).abs().max() == 0
