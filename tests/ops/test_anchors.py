import numpy as np
import pytest

from jaxdet import UserError, ops
from jaxdet.ops.anchors import kmeans_anchors
from tests.references import proto, tfod_cases, xyxy


def from_tfod(kind, f, grids, size):
    """Our anchors for a TF API message, and whether that gives them as shares of the image."""

    def pairs(name):
        return tuple(zip(f.get(f"height_{name}", ()), f.get(f"width_{name}", ()), strict=True))

    if kind == "grid_anchor_generator":
        return False, ops.grid_anchors(
            grids,
            [16],
            size,
            base_size=(f.get("height", 256), f.get("width", 256)),
            scales=f["scales"],
            aspect_ratios=f["aspect_ratios"],
            stride=(f.get("height_stride", 16), f.get("width_stride", 16)),
            offset=(f.get("height_offset", 0), f.get("width_offset", 0)),
        )
    if kind == "multiscale_anchor_generator":
        return f.get("normalize_coordinates", True), ops.multiscale_anchors(
            grids,
            [2**level for level in range(f.get("min_level", 3), f.get("max_level", 7) + 1)],
            size,
            scale=f.get("anchor_scale", 4),
            scales_per_octave=f.get("scales_per_octave", 2),
            aspect_ratios=f["aspect_ratios"],
            center_uneven=False,
        )
    return True, ops.ssd_anchors(
        grids,
        (),
        size,
        **{
            key: f[key] for key in ("min_scale", "max_scale", "scales", "aspect_ratios") if key in f
        },
        between_ratio=f.get("interpolated_scale_aspect_ratio", 1),
        reduce_lowest=f.get("reduce_boxes_in_lowest_layer", True),
        base_size=(f.get("base_anchor_height", 1), f.get("base_anchor_width", 1)),
        steps=pairs("stride"),
        offsets=pairs("offset"),
    )


@tfod_cases("anchors")
def test_anchors_agree_with_tfod(case, arrays):
    kind, size = case["config"].split()[0], case["image_hw"]
    normalised, levels = from_tfod(kind, proto(case["config"]), case["feature_map_shapes"], size)
    anchors = xyxy(np.concatenate([level.reshape(-1, 4) for level in levels]))
    np.testing.assert_allclose(
        anchors / (2 * size if normalised else 1), arrays["anchors"], rtol=1e-5, atol=1e-5
    )
    assert [level.shape[2] for level in levels] == arrays["anchors_per_location"].tolist()
    assert [level.size // 4 for level in levels] == arrays["anchors_per_layer"].tolist()


def test_multiscale_anchors_are_centred_on_an_image_of_any_size():
    [level] = ops.multiscale_anchors(
        [(2, 2)], [32], (50, 64), scale=1, scales_per_octave=1, aspect_ratios=(1,)
    )
    assert level[1, 0].tolist() == [[0, 32, 32, 64]]


def test_settings_per_map_must_fit_the_maps():
    with pytest.raises(UserError, match="scales has 1 entries for 2 maps"):
        ops.ssd_anchors([(2, 2), (1, 1)], (), (64, 64), scales=(0.5,))


def test_k_means_finds_planted_shapes():
    rng, shapes = np.random.default_rng(0), np.array([[10, 12], [20, 60], [90, 30], [200, 180]])
    sizes = shapes.repeat([900, 50, 200, 30], 0) * rng.uniform(0.9, 1.1, (1180, 2))
    np.testing.assert_allclose(kmeans_anchors(sizes, 4, rng), shapes, rtol=0.03)
    assert kmeans_anchors(np.ones((2, 2)), 3, rng).tolist() == [[1, 1]] * 3
