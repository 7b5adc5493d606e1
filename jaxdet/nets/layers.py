"""The layers that networks are made of. Their `Style` chooses among the functions of `forms`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax import lax
from jaxtyping import Array, Float

from jaxdet import devices
from jaxdet.errors import UserError, suggest
from jaxdet.nets.forms import by_platform, convolution, normalization, pooling
from jaxdet.nets.forms.storing import relu
from jaxdet.nets.forms.window import Image, Padding, Window
from jaxdet.nets.quantization import quantized
from jaxdet.parts import Decay, NonNegative
from jaxdet.structs import Tensor

Activation = Callable[[Array], Array]
ActivationName = Literal["relu", "relu6", "swish", "linear"]

ACTIVATIONS: dict[ActivationName, Activation] = {
    "relu": relu,
    "relu6": nn.relu6,
    "swish": nn.swish,
    "linear": lambda x: x,
}


@dataclasses.dataclass(frozen=True)
class Style:
    """What all the layers of a network share."""

    dtype: Literal["float32", "bfloat16"] = "float32"  # Of activations. Weights stay float32.
    padding: Literal["symmetric", "same"] = "symmetric"  # PyTorch's rule, or TensorFlow's.
    norm_momentum: Decay = 0.9
    norm_epsilon: NonNegative = 1e-5
    norm_unbiased: bool = False  # True: a batch's variance is over one less than its count.
    norm_stores_unbiased: bool = False  # True: only the stored variance is, as in TensorFlow.
    norm_scale: bool = True  # False: batch norm has a bias, and no scale.
    norm_stored: bool = False  # True: training uses stored statistics, yet scale and bias learn.
    # Above 0, stored statistics divide by the variance's root plus this, as in pjreddie's Darknet.
    norm_outer_epsilon: NonNegative = 0.0
    tuned: bool = True  # False: plain XLA operations on every platform.
    remat: bool = False  # True: the backward pass recomputes each stage of the backbone.

    def inverse_deviation(self, variance: Tensor) -> Tensor:
        """What batch norm multiplies by, given a stored variance, on the host or a device."""
        if self.norm_outer_epsilon:
            return 1 / (variance**0.5 + self.norm_outer_epsilon)
        wide = variance + self.norm_epsilon
        return wide**-0.5 if isinstance(wide, np.ndarray) else lax.rsqrt(wide)


def _as_changes(changes: Mapping[str, Any]) -> dict[str, Any]:
    if not changes:  # As in most configs, which are checked again on every override.
        return {}
    known = [field.name for field in dataclasses.fields(Style)]
    for name in set(changes) - set(known):
        raise ValueError(f"there is no field '{name}'. {suggest(name, known)}")
    checked = pydantic.TypeAdapter(Style).validate_python(changes)
    return {name: getattr(checked, name) for name in changes}


# The fields in which one part of a network differs from `model.style`.
StyleChanges = Annotated[dict[str, Any], pydantic.AfterValidator(_as_changes)]


def style_of(model: Mapping[str, Any], part: str) -> Style:
    return Style(**{**model.get("style", {}), **model.get(f"{part}_style", {})})


def conv(x: Image, kernel: Float[Array, "k k i o"], window: Window, style: Style) -> Image:
    """The same sums as the plain one, in the form that the platform runs fastest."""
    # A CPU has bfloat16 for matrix products alone. XLA emulates the rest, at a third of the speed.
    in_products = style.dtype == "bfloat16" and style.tuned and devices.is_host()
    x, kernel = (array.astype("float32" if in_products else style.dtype) for array in (x, kernel))
    if style.tuned and (form := convolution.cpu_form(x, kernel, window, in_products)):
        return by_platform(form, convolution.plain, window, x, kernel)
    # Kept out of `platform_dependent`: inside any branch or loop, a CPU runs the gradient of the
    # plain convolution some 30 times slower.
    return convolution.plain(x, kernel, window)


def max_pool(x: Image, window: Window, style: Style) -> Image:
    if style.tuned:
        return by_platform(pooling.sliced_max, pooling.plain_max, window, x)
    return pooling.plain_max(x, window)


def normalize(x: Image, scale: Array, bias: Array, style: Style) -> tuple[Image, Array, Array]:
    """Batch norm by the batch's own mean and variance, which are returned too."""
    count = x.size // x.shape[-1]
    unbiased = count / max(count - 1, 1)
    excess = unbiased if style.norm_unbiased else 1
    arrays, epsilon = (x, scale / excess**0.5, bias), style.norm_epsilon / excess
    if style.tuned:
        forms = normalization.two_pass, normalization.plain
        y, mean, variance = by_platform(*forms, epsilon, *arrays)
    else:
        y, mean, variance = normalization.plain(*arrays, epsilon)
    return y, mean, variance * (unbiased if style.norm_stores_unbiased else excess)


def average_pool(x: Image, window: Window) -> Image:
    """Padding takes no part in a mean."""

    def sums(x: Image) -> Image:
        x = window.pad(x)
        for axis in (2, 1):
            x = functools.reduce(jnp.add, window.slide(x, axis))
        return x

    return sums(x) / sums(jnp.ones_like(x[:1, ..., :1]))


def upsample(x: Image, like: Image) -> Image:
    """Nearest neighbour by a whole factor, cut to the size of a finer map."""
    h, w = like.shape[1:3]
    return x.repeat(-(-h // x.shape[1]), axis=1).repeat(-(-w // x.shape[2]), axis=2)[:, :h, :w]


class Conv(nn.Module):
    """A convolution. `separable` makes it depthwise, then pointwise, with nothing between."""

    style: Style
    features: int
    size: int = 3
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    padding: Padding | None = None  # None: the style's.
    separable: bool = False
    bias: float | None = 0.0  # Its initial value. None: no bias.
    kernel_init: nn.initializers.Initializer = nn.initializers.variance_scaling(
        2, "fan_in", "uniform"
    )

    @nn.compact
    def __call__(self, x: Image) -> Image:
        window = Window(self.size, self.stride, self.dilation, self.padding or self.style.padding)
        x = quantized(self, "input", x)
        if self.separable:
            shape = (self.size, self.size, 1, x.shape[-1])
            init = nn.initializers.variance_scaling(1, "fan_in", "uniform")
            x = conv(x, self.param("depthwise_kernel", init, shape), window, self.style)
            x, window = quantized(self, "between", x), Window(1)
        shape = (window.size, window.size, x.shape[-1] // self.groups, self.features)
        x = conv(x, self.param("kernel", self.kernel_init, shape), window, self.style)
        if self.bias is None:
            return x
        bias = self.param("bias", nn.initializers.constant(self.bias), (self.features,))
        return x + bias.astype(x.dtype)


class BatchNorm(nn.Module):
    """Its statistics span the batch of all devices, or each of its `splits` consecutive parts."""

    style: Style

    @nn.compact
    def __call__(
        self, x: Image, train: bool, most_momentum: Tensor = None, splits: int = 1
    ) -> Image:
        shape, style = x.shape[-1:], self.style
        ones = nn.initializers.ones
        scale = self.param("scale", ones, shape) if style.norm_scale else jnp.ones(shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        variance = self.variable("batch_stats", "var", jnp.ones, shape)
        if not train or style.norm_stored:
            factor = scale * style.inverse_deviation(variance.value)
            return ((x - mean.value) * factor + bias).astype(x.dtype)
        if not style.norm_epsilon:  # A channel that is constant in some batch would be 0 / 0.
            raise UserError(
                "A batch norm that learns needs model.style.norm_epsilon above 0. Set it to 1e-5, "
                "or leave train.frozen_norm on."
            )
        if splits == 1:
            y, *batch = normalize(x, scale, bias, style)
        else:
            parts = x.reshape(splits, -1, *x.shape[1:])
            y, *each = jax.vmap(lambda part: normalize(part, scale, bias, style))(parts)
            y, batch = y.reshape(x.shape), [values.mean(0) for values in each]
        momentum: Tensor = style.norm_momentum
        momentum = momentum if most_momentum is None else jnp.minimum(momentum, most_momentum)
        for running, value in zip((mean, variance), batch, strict=True):
            running.value = momentum * running.value + (1 - momentum) * value
        return y


def norm_options(**options: Any) -> contextlib.AbstractContextManager:
    """Within it, every batch norm is called with these keywords."""

    def given(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        if isinstance(context.module, BatchNorm) and context.method_name == "__call__":
            return call(*args, **kwargs, **options)
        return call(*args, **kwargs)

    return nn.intercept_methods(given)


class ConvBlock(nn.Module):
    """Convolution, then batch norm or a bias, then an activation."""

    style: Style
    features: int
    size: int = 3
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    padding: Padding | None = None
    separable: bool = False
    norm: bool = True
    activation: Activation | None = relu

    @nn.compact
    def __call__(self, x: Image, train: bool) -> Image:
        x = Conv(
            self.style,
            self.features,
            self.size,
            self.stride,
            self.dilation,
            self.groups,
            self.padding,
            self.separable,
            bias=None if self.norm else 0.0,
            name="conv",
        )(x)
        if self.norm:
            x = BatchNorm(self.style, name="norm")(x, train)
        return self.activation(x) if self.activation else quantized(self, "output", x)
