"""What Darknet's recorded values do not cover."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdet
from jaxdet import Instances, UserError, detectors, ops
from jaxdet.config_files import override
from jaxdet.detectors.yolo import Outputs, overlaps
from jaxdet.detectors.yolo.network import Network
from jaxdet.detectors.yolo.tree import Tree
from jaxdet.training import start
from tests.references import real_data
from tests.samples import run, tiny_yolo

PREDICT = dict(name="convolutional", filters=0, activation="linear")
TREE = (-1, -1, 0, 0, 2, 2)
HEADS = {
    "region": dict(name="region", anchors=((1, 1), (2, 2)), softmax=True),
    "tree": dict(name="region", anchors=((1, 1), (2, 2)), tree=TREE, map=(5, 1)),
    "yolo": dict(name="yolo", anchors=((16, 16), (30, 30)), truth_thresh=0.7),
    "ciou": dict(
        name="yolo", anchors=((16, 16), (30, 30)), iou_loss="ciou", iou_thresh=0.2, rule="alexeyab"
    ),
    "detection": dict(name="detection", side=2, num=2, sqrt=True, random=True),
}


def config_of(*layers, **overrides):
    return tiny_yolo(model__layers=layers, **overrides)


def head_loss(head, classes=2):
    """The cost of a random input, and its gradient, as a function of the truth."""
    detector = detectors.build(config_of(PREDICT, HEADS[head]), classes)
    shape = {"detection": (1, 1, 48), "tree": (4, 4, 22)}.get(head, (4, 4, 14))
    x = np.random.default_rng(0).normal(0.3, 0.3, (1, *shape)).astype(np.float32)

    def cost(x, truth):
        truth = jax.tree.map(lambda field: field[None], truth)
        terms, _ = detector.loss(Outputs((x,), (64, 64)), truth, step=9000, key=jax.random.key(0))
        return sum(terms.values())

    return functools.partial(jax.jit(jax.value_and_grad(cost)), x)


@pytest.mark.parametrize("head", HEADS)
def test_odd_rows_padding_and_ignore_regions(head):
    loss = head_loss(head)
    boxes = np.float32([[0, 0, 1e-3, 64], [60, 60, 68, 68], [5, 5, 30, 30], [0, 0, 64, 64]])
    flags = np.array([True, True, True, False])
    truth = Instances(boxes, np.int32([0, 1, 1, -1]), flags, ignore=np.zeros(4, bool))
    cost, gradient = loss(truth)
    assert np.isfinite(gradient).all()
    for junk in 0, np.nan:
        other = loss(truth.replace(boxes=np.where(flags[:, None], boxes, np.float32(junk))))
        jax.tree.map(np.testing.assert_array_equal, other, (cost, gradient))
    # A region over everything, alone, leaves almost nothing to learn.
    empty = loss(truth.replace(valid=np.zeros(4, bool)))[0]
    assert loss(truth.replace(valid=~flags, ignore=~flags))[0] < 0.5 * empty


def test_a_map_names_the_nodes_that_its_classes_learn_and_score():
    def truth(*labels):
        return Instances.of([[5, 5, 30, 30], [30, 30, 60, 60]], labels)

    mapped, direct = head_loss("tree")(truth(0, 1)), head_loss("tree", 6)(truth(5, 1))
    jax.tree.map(np.testing.assert_array_equal, mapped, direct)
    with pytest.raises(UserError, match="3 classes, but the tree has 6 and its map 2"):
        head_loss("tree", 3)(truth(0, 1))

    x = np.zeros((1, 1, 1, 22), np.float32)
    config = config_of(PREDICT, HEADS["tree"], model__nms__iou_threshold=1)
    found = jax.jit(detectors.build(config, 2).decode)(Outputs((x,), (64, 64)), None)
    assert found.labels[found.valid].tolist() == [1, 1, 0, 0]
    np.testing.assert_allclose(found.scores[found.valid], [1 / 4, 1 / 4, 1 / 16, 1 / 16])


@given(st.integers(0, 999))
def test_a_tree_agrees_with_plain_loops(seed):
    rng, parents = np.random.default_rng(seed % 4), [-1, -1]
    for node in range(8):
        parents += [node] * int(rng.integers(1, 4)) if node < len(parents) else []
    tree, logits = Tree(tuple(parents)), np.random.default_rng(seed).normal(0, 2, len(parents))
    expected = np.exp(logits) / [np.exp(logits[np.equal(parents, p)]).sum() for p in parents]
    for node, parent in enumerate(parents):
        expected[node] *= expected[parent] if parent >= 0 else 1
    np.testing.assert_allclose(
        tree.absolute(tree.softmax(jnp.float32(logits[None])))[0], expected, 1e-4
    )


@pytest.mark.parametrize("kind", ["iou", "giou", "diou", "ciou"])
def test_a_small_step_in_each_direction_improves_the_overlap(kind):
    rng = np.random.default_rng(0)
    centers, sizes = rng.uniform(0.4, 0.6, (2, 50, 2)), rng.uniform(0.25, 0.5, (2, 50, 2))
    boxes, wanted = np.concatenate([centers - sizes / 2, centers + sizes / 2], -1)
    ways = jax.jit(jax.vmap(functools.partial(overlaps.direction, kind=kind)))(boxes, wanted)
    move, grow = np.split(1e-4 * np.array(ways), 2, 1)
    gain = ops.iou(boxes + np.hstack([move - grow / 2, move + grow / 2]), wanted) - ops.iou(
        boxes, wanted
    )
    assert gain.mean() > 1e-4


def test_binary_layers_pass_gradients_straight_through():
    def gradients(kernel, images, **flags):
        layer = dict(name="convolutional", filters=2, activation="linear", **flags)
        network = Network(config_of(layer).model, 1)

        def total(kernel, images):
            params = {"layers": {"000": dict(kernel=kernel, bias=np.zeros(2))}}
            return (network.apply({"params": params}, images, False)[-1] ** 2).sum()

        return jax.jit(jax.grad(total, (0, 1)))(kernel, images)

    rng = np.random.default_rng(0)
    kernel, images = rng.normal(size=(1, 1, 3, 2)), rng.normal(0, 255, (1, 4, 4, 3))
    plain = gradients(np.sign(kernel) * abs(kernel).mean(2, keepdims=True), 255 * np.sign(images))
    ours = gradients(kernel, images, xnor=True)
    np.testing.assert_allclose(ours[0], plain[0], 1e-4)
    np.testing.assert_allclose(ours[1], plain[1] * (abs(images) < 255), 1e-4)


def test_held_layers_learn_only_later_and_dropout_and_remat_work():
    first = dict(name="convolutional", filters=4, size=16, stride=16, activation="leaky")
    layers = first, dict(name="dropout"), PREDICT, HEADS["region"]
    config = config_of(*layers, model__held=(1, 5), model__style__remat=True)
    detector, images = detectors.build(config, 2), np.full((1, 64, 64, 3), 99, np.uint8)

    @jax.jit
    @jax.grad
    def gradient(variables, step, key):
        return (
            detector.apply(variables, images, None, train=True, step=step, key=key)[0].maps[0].sum()
        )

    variables = start.initial_variables(config, detector)
    early, late, again = (
        gradient(variables, step, jax.random.key(seed))["params"]["layers"]
        for step, seed in ((4, 0), (5, 0), (5, 1))
    )
    assert (early["000"]["kernel"].any(), late["000"]["kernel"].any()) == (False, True)
    np.testing.assert_array_equal(early["002"]["kernel"], late["002"]["kernel"])
    assert (again["002"]["kernel"] != late["002"]["kernel"]).any()


def test_prepared_variables_give_the_same_detections_and_follow_changes():
    config, rng = tiny_yolo(data__size=(48, 80)), np.random.default_rng(0)
    config.data.class_names = ("a", "b")
    variables = start.initial_variables(config, detectors.build(config, 2))
    variables = jax.tree.map(lambda x: x + rng.uniform(0, 0.01, x.shape).astype("f4"), variables)
    model, image = jaxdet.Model(config, variables), rng.integers(0, 256, (48, 80, 3), np.uint8)
    untuned = override(config, {"model.style.tuned": False})
    [fast], [plain] = model.predict([image]), jaxdet.Model(untuned, variables).predict([image])
    assert (
        "winograd" in model._engine.prepared(model.variables)["params"]["layers"]["003"]
        or jax.default_backend() != "cpu"
    )
    np.testing.assert_allclose(fast.scores, plain.scores, atol=1e-5)
    np.testing.assert_allclose(fast.boxes[:5], plain.boxes[:5], atol=1e-3)
    model.variables["params"]["layers"]["007"]["bias"] -= 99
    assert len(model.predict([image])[0].scores) == 0


def test_a_grey_network_takes_colour_images():
    config = config_of(dict(name="activation"), model__channels=1)
    grey = Network(config.model, 1).apply({}, np.uint8([[[[255, 0, 0], [9, 9, 9]]]]), False)[-1]
    np.testing.assert_allclose(grey.ravel(), [77 / 256, 9 / 255], 1e-6)


def test_proposals_score_their_objectness():
    config = config_of(PREDICT, HEADS["yolo"], model__proposals_only=True)
    found = jax.jit(detectors.build(config, 2).decode)(
        Outputs((np.zeros((1, 1, 1, 14)),), (64, 64)), None
    )
    assert found.scores[found.valid].tolist() == [0.5, 0.5]


def test_check_suggests_anchors_that_fit(blocks, tmp_path):
    command = "check", "--config=yolo", f"--config.data.path={blocks}", f"--output={tmp_path}"
    status, out, _ = run(*command)
    [flag] = [line.split(": ")[1].strip("'") for line in out.splitlines() if "For k-means" in line]

    def fits(out):
        return [
            float(line.split()[-1])
            for line in out.splitlines()
            if line.startswith((" now", " k-means"))
        ]

    now, better = fits(out)
    assert (status, better > max(now, 0.85), (tmp_path / "anchors.png").exists()) == (0, True, True)
    assert fits(run(*command, flag)[1]) == pytest.approx([better, better], abs=0.011)


def test_a_network_of_one_size_refuses_multi_scale_before_it_starts(blocks, tmp_path):
    layers = dict(name="connected", output=0), HEADS["detection"]
    config = tiny_yolo(blocks, model__layers=layers, data__multiscale__factors=(1, 2))
    with pytest.raises(UserError, match="cannot take 96x96: its weights are for one size"):
        jaxdet.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.long
def test_the_default_config_learns_real_data(tmp_path):
    model = jaxdet.train(jaxdet.load_config("yolo", {"data.path": real_data("bccd")}), tmp_path)
    assert model.evaluate(jaxdet.open_dataset(real_data("bccd"), "val")).scores["AP50"] > 0.87
