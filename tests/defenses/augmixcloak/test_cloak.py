import pickle

import numpy as np
import pytest
import torch
from torch import nn

from fedaudit.data.phash import phash
from fedaudit.defenses.augmixcloak.cloak import Cloak
from fedaudit.defenses.augmixcloak.defense import AugMixCloak
from fedaudit.federation.defense import Host
from fedaudit.federation.records import Records
from fedaudit.support.errors import InputError
from tests.defenses.augmixcloak.images import smooth_images

IMAGES = smooth_images(120)
LABELS = np.arange(120) % 4
OWN, NEIGHBOUR, OTHER = slice(40), slice(40, 80), slice(80, 120)
STRONG = {"counts": [1, 3], "weights": [0.5, 0.5]}


def build(part=OWN, **settings):
    return Cloak.build(IMAGES[part], LABELS[part], **settings)


def changed(cloak, images=IMAGES):
    return (cloak(images) != images).any(axis=(1, 2, 3))


def test_only_its_own_and_its_neighbours_images_are_changed():
    alone = build()
    joined = alone.with_neighbors(build(NEIGHBOUR).hashes)
    assert changed(alone).tolist() == alone.fires(IMAGES).tolist() == [True] * 40 + [False] * 80
    assert changed(joined).tolist() == [True] * 80 + [False] * 40
    assert np.array_equal(joined.hashes, alone.hashes)
    assert np.array_equal(joined.prototypes, alone.prototypes)


@pytest.mark.parametrize("radius", [2, 6])
def test_the_radius_gate_fires_as_far_as_its_radius(radius):
    noise = (
        np.random.default_rng(0).normal(size=(40, 3, 32, 32)) * np.arange(40)[:, None, None, None]
    )
    noisy = (IMAGES[OWN] + 3 * noise).clip(0, 255).astype(np.uint8)
    nearest = np.bitwise_count(phash(noisy)[:, None] ^ phash(IMAGES[OWN])).min(axis=1)
    assert {radius, radius + 2} <= set(nearest)
    assert np.array_equal(changed(build(gate="radius", radius=radius), noisy), nearest <= radius)


def test_always_changes_everything_and_keeps_no_list(tmp_path):
    cloak = build(gate="always")
    assert changed(cloak).all()
    assert not len(cloak.hashes)
    with pytest.raises(InputError, match="keeps no hash list"):
        cloak.save_hashes(tmp_path / "list")
    with pytest.raises(InputError, match="keeps no hash list"):
        cloak.with_neighbors(build().hashes)


def test_without_an_operation_a_query_is_still_fused_with_the_prototype_of_its_hash():
    cloak = build(alpha=0.6, counts=[0], weights=[1])
    classes = [h % 4 for h in phash(IMAGES[OWN]).tolist()]
    expected = 0.6 * IMAGES[OWN] + 0.4 * cloak.prototypes[classes]
    assert np.abs(cloak(IMAGES[OWN]) - expected).max() < 0.5001


@pytest.mark.parametrize(("channels", "size"), [(1, 28), (3, 32), (3, 224)])
def test_an_answer_does_not_depend_on_the_batch(channels, size):
    images = smooth_images(30 if size < 100 else 5, channels, size)
    cloak = Cloak.build(images[1:], np.arange(1, len(images)) % 3, **STRONG)
    together = cloak(images)
    assert np.array_equal(np.concatenate([cloak(image[None]) for image in images]), together)
    assert np.array_equal(cloak(images[::-1]), together[::-1])
    assert cloak(images[:0]).shape == images[:0].shape


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.transpose(0, 2, 3, 1),
        lambda x: x.astype(np.uint16) * 257,
        lambda x: x / 255,
        torch.tensor,
        lambda x: torch.tensor(x) / 255,
        lambda x: (torch.tensor(x) / 255).requires_grad_(),
        lambda x: torch.tensor(x).permute(0, 2, 3, 1).half() / 255,
    ],
)
def test_any_layout_and_type_gives_the_same_pictures_in_that_form(form):
    given = form(IMAGES)
    served = Cloak.build(given[OWN], torch.tensor(LABELS[OWN]), **STRONG)(given)
    expected = form(build(**STRONG)(IMAGES))
    assert (type(served), served.dtype) == (type(given), given.dtype)
    assert (served == expected).all()
    assert (given == form(IMAGES)).all()


def test_grey_images_need_no_channel_axis():
    grey = IMAGES[:, :1]
    expected = Cloak.build(grey, LABELS)(grey)[:, 0]
    assert np.array_equal(Cloak.build(list(grey[:, 0]), LABELS)(grey[:, 0]), expected)


@pytest.mark.parametrize(
    "labels", [LABELS * 4 + 3, np.array(list("abcd"))[LABELS], LABELS[:, None], np.eye(4)[LABELS]]
)
def test_labels_may_have_any_form(labels):
    assert np.array_equal(Cloak.build(IMAGES, labels).prototypes, build(slice(None)).prototypes)


def test_a_wrapped_module_answers_alike_twice_and_any_function_can_be_wrapped():
    cloak, inputs = build(), torch.tensor(IMAGES) / 255
    model = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(3072, 4), nn.BatchNorm1d(4))
    served = cloak.wrap(model)
    assert torch.equal(served(inputs), served(inputs))
    assert (served(inputs) != model(inputs)).any(dim=1).tolist() == [True] * 40 + [False] * 80
    assert np.array_equal(cloak.wrap(np.mean)(IMAGES, axis=0), cloak(IMAGES).mean(axis=0))


def test_it_can_be_sent_to_a_worker_and_prints_no_hash():
    cloak = build(gate="radius")
    assert np.array_equal(cloak(IMAGES), pickle.loads(pickle.dumps(cloak))(IMAGES))
    assert str(cloak.hashes[0]) not in repr(cloak)


@pytest.mark.parametrize("gate", ["exact", "radius", "always"])
def test_the_audited_cloak_is_the_deployed_one_whatever_was_asked_before(gate):
    own, other = (Records(IMAGES, np.arange(120)[part], LABELS[part]) for part in (OWN, NEIGHBOUR))
    for settings in ({}, STRONG, {"alpha": 0.5, **STRONG}):
        for circle in ([own], [other, own]):
            deployed = build(gate=gate, **settings)
            if gate != "always" and len(circle) > 1:
                deployed = deployed.with_neighbors(build(NEIGHBOUR).hashes)
            audited = AugMixCloak(gate=gate, **settings).at_query(np.array, Host(own, circle, 4))
            assert np.array_equal(audited(IMAGES), deployed(IMAGES))


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (IMAGES[0], "built from colour images of 32 × 32"),
        (IMAGES[..., :28], "built from colour images of 32 × 32"),
        (IMAGES.reshape(120, -1), "not a batch of grey or colour images"),
        (IMAGES / 127.5 - 1, "range from -1 to 1"),
        (IMAGES * 1.0, "range from 0 to 255"),
        (IMAGES * np.nan, "range from nan"),
        (IMAGES.astype(int), "of type int64"),
        ([IMAGES[0], IMAGES[1, :, :9]], "differ in shape"),
    ],
)
def test_a_query_that_would_slip_past_the_gate_by_its_form_is_refused(images, cause):
    with pytest.raises(InputError, match=cause):
        build()(images)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"alpha": 1.5}, "alpha: 1.5"),
        ({"alpha": float("nan")}, "alpha: nan"),
        ({"alfa": 0.5}, "Use 'alpha'"),
        ({"gate": "near"}, "'exact', 'radius' or 'always'"),
        ({"radius": 4}, "has no radius"),
        ({"gate": "radius", "radius": 0}, "radius: 0"),
        ({"counts": [0, 13]}, "counts: 13"),
        ({"counts": [1]}, "one weight for each count"),
        ({"weights": (0.5, 0.6)}, "add up to 1.1"),
        ({"num_classes": 3}, "from 0 to 2"),
        ({"num_classes": 0}, "num_classes: it is 0"),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(InputError, match=cause):
        build(**settings)


def test_all_faults_of_a_build_come_at_once():
    with pytest.raises(InputError) as raised:
        Cloak.build(IMAGES, LABELS[:5], alpha=2, gate=None)
    assert {fault.place for fault in raised.value.faults} == {"alpha", "gate", "labels"}


def test_hashes_that_lost_their_low_bits_are_refused():
    hashes = build(NEIGHBOUR).hashes
    assert np.array_equal(build().with_neighbors(hashes.tolist()).neighbor_hashes, hashes)
    with pytest.raises(InputError, match="float64"):
        build().with_neighbors(hashes.astype(float))
