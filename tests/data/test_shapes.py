import cv2
import numpy as np
import tensorflow_datasets as tfds

import jaxdet
from jaxdet.data.scenes import draw_scene
from jaxdet.runtime import cache_dir
from tests.samples import plain_iou


def test_the_prepared_set_holds_the_scenes():
    dataset = jaxdet.open_dataset(split="val")
    for index, example in zip(range(10), dataset, strict=False):
        scene = draw_scene(np.random.default_rng([1, index]))
        np.testing.assert_array_equal(example.image, scene.image)
        assert example.truth.labels.tolist() == scene.labels
        for box, crop, mask in zip(
            example.truth.boxes.astype(int), example.truth.masks, scene.masks, strict=True
        ):
            ys, xs = np.nonzero(mask)
            assert box.tolist() == [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
            pasted = cv2.resize(crop, box[2:] - box[:2]) > 127
            assert (pasted == mask[box[1] : box[3], box[0] : box[2]]).mean() > 0.95
    builder = tfds.builder_from_directory(cache_dir() / "datasets/jaxdet_shapes/2.0.0")
    assert builder.info.splits["val"].num_examples == len(dataset) == 100


def test_scenes_vary_and_splits_share_none():
    train, val = jaxdet.open_dataset(), jaxdet.open_dataset(split="val")
    boxes = [val.truth(index).boxes for index in range(len(val))]
    sides = np.concatenate([b[:, 2:] - b[:, :2] for b in boxes]).prod(1) ** 0.5
    assert sides.min() < 32 < 96 < sides.max()
    assert sum((np.triu(plain_iou(b, b), 1) > 0.1).any() for b in boxes) > 20
    assert len({record.size for record in val.records}) > 3
    assert not {b.tobytes() for b in boxes} & {
        train.truth(index).boxes.tobytes() for index in range(len(train))
    }
