import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdet.nets import layers
from jaxdet.nets.forms import convolution, skipping, winograd
from jaxdet.nets.layers import Style, Window

# Each case names the form that it must reach, so that none is compared with itself.
CASES = [
    ("_per_tap", Window(1), 8, 1),
    ("_per_tap", Window(1, 2), 8, 1),
    ("_per_tap", Window(3, 2), 8, 1),
    ("_per_tap", Window(3, 2, padding="same"), 8, 1),
    ("_unstrided", Window(3), 8, 1),
    ("_unstrided", Window(3, dilation=3), 8, 1),
    ("_unstrided", Window(3, padding="valid"), 8, 1),
    ("_unstrided", Window(4, padding="same"), 8, 1),
    ("_patches", Window(4, 4, padding="same"), 3, 1),
    ("_patches", Window(2, 2, padding="valid"), 3, 1),
    ("depthwise", Window(3), 6, 6),
    ("depthwise", Window(3, 2), 6, 6),
    ("depthwise", Window(5, 2, padding="same"), 6, 6),
    ("depthwise", Window(3, dilation=2), 6, 6),
    ("depthwise", Window(3, 2, padding="valid"), 6, 6),
    ("_stem", Window(7, 2), 3, 1),
    ("_stem", Window(3, 2, padding="same"), 3, 1),
    ("_canonical", Window(3, dilation=2), 3, 1),
    ("_stem", Window(3), 3, 1),
    ("_stem", Window(3, 2, padding="valid"), 1, 1),
    ("_canonical", Window(7, 4), 3, 1),
    (None, Window(3), 6, 2),
]


def value_and_gradients(function, *arrays):
    @jax.jit
    def run(*arrays):
        y, pull = jax.vjp(function, *arrays)
        return y, *pull(jnp.sin(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype))

    return [np.asarray(result, np.float32) for result in run(*arrays)]


@pytest.mark.parametrize(("form", "window", "channels", "groups"), CASES, ids=str)
def test_tuned_convolution_equals_plain(form, window, channels, groups):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 15, 14, channels), np.float32)
    kernel = rng.standard_normal((window.size, window.size, channels // groups, 6), np.float32)
    assert convolution.cpu_form(x, kernel, window) is (form and getattr(convolution, form))
    plain = value_and_gradients(lambda *a: layers.conv(*a, window, Style(tuned=False)), x, kernel)
    for dtype, tolerance in ("float32", 1e-5), ("bfloat16", 3e-2):
        tuned = value_and_gradients(
            lambda *a, d=dtype: layers.conv(*a, window, Style(dtype=d)), x, kernel
        )
        for ours, theirs in zip(tuned, plain, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max())


def test_a_large_batch_gives_its_kernel_gradient_in_parts(monkeypatch):
    rng = np.random.default_rng(0)
    x, kernel = (rng.standard_normal(shape, np.float32) for shape in [(6, 5, 7, 8), (3, 3, 8, 4)])
    monkeypatch.setattr(convolution, "_MAX_ELEMENTS", x.size // 3)
    tuned, plain = (
        value_and_gradients(lambda *a, t=t: layers.conv(*a, Window(3), Style(tuned=t)), x, kernel)
        for t in (True, False)
    )
    np.testing.assert_allclose(tuned[2], plain[2], atol=1e-4)


@pytest.mark.parametrize("window", [Window(3, 2), Window(2, 2, padding="same"), Window(3)], ids=str)
def test_tuned_pooling_equals_plain_with_ties(window):
    x = np.random.default_rng(0).integers(-3, 2, (2, 9, 12, 4)).astype(np.float32)
    tuned, plain = (
        value_and_gradients(lambda x, t=t: layers.max_pool(x, window, Style(tuned=t)), x)
        for t in (True, False)
    )
    for ours, theirs in zip(tuned, plain, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize(
    ("platform", "tuned", "plain"),
    [("cpu", True, False), ("cpu", False, True), ("cuda", True, False), ("tpu", True, True)],
)
def test_which_platforms_get_the_tuned_depthwise_form(platform, tuned, plain):
    conv = jax.jit(lambda x, kernel: layers.conv(x, kernel, Window(3), Style(tuned=tuned)))
    lowered = conv.trace(np.ones((1, 8, 8, 4)), np.ones((3, 3, 1, 4))).lower(
        lowering_platforms=(platform,)
    )
    assert ("stablehlo.convolution" in lowered.as_text()) == plain


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_only_a_cpu_gets_the_tuned_dense_form(platform):
    conv = jax.jit(lambda x, kernel: layers.conv(x, kernel, Window(1), Style()))
    traced = conv.trace(np.ones((1, 8, 8, 4)), np.ones((1, 1, 4, 4)))
    lowered = traced.lower(lowering_platforms=(platform,))
    assert ("stablehlo.convolution" in lowered.as_text()) == (platform != "cpu")


@pytest.mark.parametrize("shape", [(3, 3, 128, 160), (1, 1, 128, 8), (3, 3, 1, 128)])
def test_a_gpu_keeps_its_activations_in_bfloat16(shape, monkeypatch):
    monkeypatch.setattr(layers.devices, "is_host", lambda: False)
    conv = functools.partial(layers.conv, window=Window(shape[0]), style=Style(dtype="bfloat16"))
    arrays = np.ones((2, 40, 48, 128), "f4"), np.ones(shape, "f4")
    assert jax.eval_shape(conv, *arrays).dtype == jnp.bfloat16
    gradient = jax.jit(jax.grad(lambda *a: conv(*a).sum(dtype="f4"), (0, 1)))
    assert "bf16" in gradient.trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("train", [True, False])
def test_batch_norm_equals_flax(tuned, train):
    rng = np.random.default_rng(0)
    x = 1 + 2 * rng.standard_normal((3, 8, 5, 4), np.float32)
    scale, bias, mean, var = 0.5 + rng.random((4, 4), np.float32)

    def results(layer, mode):
        def apply(x, scale, bias):
            variables = dict(
                params=dict(scale=scale, bias=bias), batch_stats=dict(mean=mean, var=var)
            )
            return layer.apply(variables, x, mode, mutable=["batch_stats"])

        return value_and_gradients(lambda *a: apply(*a)[0], x, scale, bias), apply(x, scale, bias)[
            1
        ]

    ours = results(layers.BatchNorm(Style(tuned=tuned)), train)
    theirs = results(nn.BatchNorm(momentum=0.9, epsilon=1e-5), not train)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), ours, theirs)


@pytest.mark.parametrize(
    ("window", "inputs"), [(Window(1), 8), (Window(3), 8), (Window(3, 2), 1)], ids=str
)
def test_a_gradient_of_a_gradient_equals_the_plain_one(window, inputs):
    rng = np.random.default_rng(0)
    shapes = (2, 6, 5, 8), (window.size, window.size, inputs, 8), (8,)
    x, kernel, scale = (rng.standard_normal(shape, np.float32) for shape in shapes)

    def penalty(style, *arrays):
        def loss(x, kernel, scale):
            y = layers.normalize(layers.conv(x, kernel, window, style), scale, scale, style)[0]
            return jnp.sin(layers.relu(y)).sum()

        return sum(jnp.square(part).sum() for part in jax.grad(loss, (0, 1, 2))(*arrays))

    tuned, plain = (
        value_and_gradients(
            lambda *a, t=t: jnp.full(2, penalty(Style(tuned=t), *a)), x, kernel, scale
        )
        for t in (True, False)
    )
    for ours, theirs in zip(tuned, plain, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


def test_pooling_hides_no_nan():
    x = jnp.where(jnp.eye(4), jnp.nan, 1.0).reshape(4, 2, 2, 1)
    assert np.isnan(layers.max_pool(x, Window(2, 2, padding="valid"), Style())).all()


def test_relu_equals_flax_at_its_kink_too():
    x = jnp.array([-jnp.inf, -1, -0.0, 0, 1e-30, 2, jnp.nan])
    np.testing.assert_equal(*(value_and_gradients(f, x) for f in (layers.relu, nn.relu)))


def test_padding_rules():
    x = np.zeros((1, 8, 7, 1))
    assert Window(3, 2, padding="same").pads(x) == [(0, 1), (1, 1)]
    assert Window(3, 2).pads(x) == [(1, 1), (1, 1)]


@pytest.mark.parametrize(("size", "tile"), [((1, 1), 2), ((6, 7), 2), ((13, 4), 2), ((3, 8), 4)])
def test_winograds_convolution_is_the_plain_one(size, tile):
    rng = np.random.default_rng(0)
    x, kernel = (np.float32(rng.normal(size=shape)) for shape in ((2, *size, 5), (3, 3, 5, 4)))
    ours = jax.jit(winograd.conv)(x, winograd.transformed(kernel, tile))
    np.testing.assert_allclose(ours, convolution.plain(x, kernel, Window(3)), atol=1e-5 * tile)


def test_a_large_convolution_takes_winograds_form_with_its_gradients():
    rng = np.random.default_rng(0)
    shapes = (2, 37, 46, 128), (3, 3, 128, 160)
    x, kernel = (rng.standard_normal(shape, np.float32) for shape in shapes)
    assert convolution.cpu_form(x, kernel, Window(3)) is convolution._winograd
    for other in Window(3, padding="valid"), Window(3, 2), Window(3, dilation=2):
        assert convolution.cpu_form(x, kernel, other) is not convolution._winograd
    tuned, plain = (
        value_and_gradients(lambda *a, t=t: layers.conv(*a, Window(3), Style(tuned=t)), x, kernel)
        for t in (True, False)
    )
    for ours, theirs in zip(tuned, plain, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max())


def test_skipping_regions_changes_none_that_are_needed():
    rng = np.random.default_rng(0)
    x, weights = (rng.standard_normal(shape, np.float32) for shape in [(2, 70, 3), (3, 5)])
    needed = np.zeros((2, 70), bool)
    needed[0, :5] = needed[1, [20, 69]] = True

    def skipped(x, weights):
        return skipping.where_needed(lambda part: jnp.tanh(part @ weights), needed, x)

    tuned, plain = (
        value_and_gradients(lambda *a, f=f: f(*a) * needed[..., None], x, weights)
        for f in (skipped, lambda x, weights: jnp.tanh(x @ weights))
    )
    for ours, theirs in zip(tuned, plain, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    with jax.default_device("cpu"):
        assert not jax.jit(skipped)(x, weights)[:, 32:64].any()


@pytest.mark.parametrize(("step", "momentum"), [(0, 0), (90, 0.9), (10**6, 0.997)])
def test_a_warming_norm_soon_forgets_its_start(step, momentum):
    norm, x = layers.BatchNorm(Style(norm_momentum=0.997)), np.full((2, 2, 2, 1), 5.0, "f4")
    variables = norm.init(jax.random.key(0), x, False)
    with layers.norm_options(most_momentum=step / (10 + step)):
        _, state = norm.apply(variables, x, True, mutable=["batch_stats"])
    assert state["batch_stats"]["mean"] == pytest.approx(5 * (1 - momentum), rel=1e-4)


def test_a_split_norm_is_the_norm_of_each_part():
    norm = layers.BatchNorm(Style(norm_momentum=0))
    x, weights = np.random.default_rng(0).normal(3, 2, (2, 6, 4, 4, 5)).astype("f4")
    variables = norm.init(jax.random.key(0), x, False)

    @functools.partial(jax.jit, static_argnums=2)
    @functools.partial(jax.grad, has_aux=True)
    def gradient(x, weights, splits):
        y, state = norm.apply(variables, x, True, splits=splits, mutable=["batch_stats"])
        return (y * weights).sum(), (y, state["batch_stats"]["var"])

    slopes, (y, variance) = gradient(x, weights, 3)
    parts = x.reshape(3, -1, 5)
    spread = parts.var(1, keepdims=True)
    expected = (parts - parts.mean(1, keepdims=True)) / np.sqrt(spread + norm.style.norm_epsilon)
    np.testing.assert_allclose(y, expected.reshape(x.shape), atol=1e-4)
    np.testing.assert_allclose(variance, spread.mean((0, 1)), rtol=1e-4)
    np.testing.assert_allclose(slopes[2:4], gradient(x[2:4], weights[2:4], 1)[0], atol=1e-4)
