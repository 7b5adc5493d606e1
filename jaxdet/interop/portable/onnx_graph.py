"""From a jaxpr of fixed shapes to ONNX's nodes.

jax2onnx would do this, but none of its releases both installs beside our Orbax and converts NMS.
The primitives here have an operator of their own. `onnx_rewrites` reduces the others to these.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend import core
from jax.interpreters import partial_eval
from onnx import helper, numpy_helper

from jaxdet.errors import UserError
from jaxdet.interop.portable.onnx_rewrites import REWRITES
from jaxdet.interop.portable.onnx_rewrites.control import scalar_loop

OPSET = 18

_NAMESAKES = "abs add and atan ceil cos div erf exp floor log max min mul neg not or pow sign sin"
_SAME = {name: name.title() for name in (*_NAMESAKES.split(), "sqrt", "sub", "tanh", "xor")}
_SAME |= dict(eq="Equal", lt="Less", le="LessOrEqual", gt="Greater", ge="GreaterOrEqual")
_SAME |= dict(logistic="Sigmoid")
_REDUCTIONS = {f"reduce_{n}": f"Reduce{n.title()}" for n in ("sum", "prod", "max", "min")}
_CALLS = dict(  # With the parameter that holds what they call.
    jit="jaxpr",
    checkpoint="jaxpr",
    closed_call="call_jaxpr",
    custom_jvp_call="call_jaxpr",
    custom_vjp_call="call_jaxpr",
    custom_vmap_call="call",
)


def _element(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def typed(name: str, dtype: Any, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element(dtype), shape)


def _read_by(node: onnx.NodeProto) -> list[str]:
    inner = (own for attribute in node.attribute for own in attribute.g.node)
    return [*node.input, *(name for own in inner for name in _read_by(own))]


class Graph:
    """Values go by their names. The body of a loop sees those of the graph around it."""

    def __init__(self, outer: "Graph | None" = None) -> None:
        self._nodes, self._constants = list[onnx.NodeProto](), list[onnx.TensorProto]()
        self._names: Any = outer._names if outer else (f"v{n}" for n in itertools.count())
        self._types: dict[str, Any] = outer._types if outer else {}

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        name, array = next(self._names), np.asarray(value, dtype)
        self._constants.append(numpy_helper.from_array(array, name))
        self._types[name] = jax.ShapeDtypeStruct(array.shape, array.dtype)
        return name

    def nodes(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """An operator's outputs. An input that is not a name is a constant of whole numbers."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = [next(self._names) for _ in range(count)]
        self._nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.nodes(1, operator, *inputs, **attributes)[0]

    def cast(self, x: str, dtype: Any) -> str:
        return self.node("Cast", x, to=_element(dtype))

    def closed(self, types: Sequence[Any], body: Callable[..., Sequence[str]]) -> onnx.GraphProto:
        """This graph, as `body` builds it from inputs of those shapes and types."""
        inputs = {next(self._names): kind for kind in types}
        self._types |= inputs
        outputs = {self.node("Identity", x): self._types[x] for x in body(*inputs)}
        a, b = ([typed(n, x.dtype, x.shape) for n, x in end.items()] for end in (inputs, outputs))
        needed, nodes = set(outputs), []
        for node in reversed(self._nodes):  # A rewrite may leave its operands unused.
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(_read_by(node))
        constants = [constant for constant in self._constants if constant.name in needed]
        return helper.make_graph(nodes[::-1], next(self._names), a, b, constants)

    def call(self, function: Callable[..., Any], *inputs: str) -> list[str]:
        """Trace a JAX function on these values, and add what its results depend on."""
        traced = jax.make_jaxpr(function)(*(self._types[x] for x in inputs))
        live, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), True)
        return self._inline(core.ClosedJaxpr(live, traced.consts), inputs)

    def _inline(self, called: Any, inputs: Sequence[str]) -> list[str]:
        jaxpr = getattr(called, "jaxpr", called)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        constants = dict(zip(jaxpr.constvars, getattr(called, "consts", ()), strict=True))

        def read(x: Any) -> str:
            dtype = x.aval.dtype
            if isinstance(x, core.Literal):
                return self.constant(x.val, dtype)
            if x not in known:
                known[x] = self.constant(constants[x], dtype)
            return known[x]

        for equation in jaxpr.eqns:
            results = self._translate(equation, [read(x) for x in equation.invars])
            results = [results] if isinstance(results, str) else results
            for x, name in zip(equation.outvars, results, strict=True):
                known[x], self._types[name] = name, jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype)
        return [read(x) for x in jaxpr.outvars]

    def _translate(self, equation: Any, inputs: list[str]) -> str | Sequence[str]:
        name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
        match name:
            case _ if name in _CALLS:
                return self._inline(params[_CALLS[name]], inputs)
            case _ if name in REWRITES:
                return self.call(functools.partial(REWRITES[name], **params), *inputs)
            case "and" | "or" | "xor" | "not" if result.dtype != bool:
                return self.node(f"Bitwise{_SAME[name]}", *inputs)
            case _ if name in _SAME:
                return self.node(_SAME[name], *inputs)
            case _ if name in _REDUCTIONS:
                options = dict(keepdims=0, noop_with_empty_axes=1)
                return self.node(_REDUCTIONS[name], *inputs, params["axes"], **options)
            case "onnx":
                if params["operator"] == "ScatterND":
                    inputs[1] = self.cast(inputs[1], np.int64)
                return self.node(params["operator"], *inputs, **dict(params["attributes"]))
            case "convert_element_type":
                return self.cast(inputs[0], result.dtype)
            case "reshape" | "squeeze" if params.get("dimensions") is None or name == "squeeze":
                return self.node("Reshape", *inputs, result.shape, allowzero=1)
            case "transpose":
                return self.node("Transpose", *inputs, perm=params["permutation"])
            case "broadcast_in_dim":
                shape = np.ones(result.ndim, int)
                shape[list(params["broadcast_dimensions"])] = self._types[inputs[0]].shape
                lifted = self.node("Reshape", *inputs, shape, allowzero=1)
                is_whole = tuple(shape) == result.shape
                return lifted if is_whole else self.node("Expand", lifted, result.shape)
            case "concatenate":
                return self.node("Concat", *inputs, axis=params["dimension"])
            case "slice":
                ends = params["start_indices"], params["limit_indices"]
                steps = params["strides"] or [1] * result.ndim
                return self.node("Slice", *inputs, *ends, range(result.ndim), steps)
            case "argmax" | "argmin":
                operator, [axis] = f"Arg{name[3:].title()}", params["axes"]
                places = self.node(operator, self._ordered(inputs[0]), axis=axis, keepdims=0)
                return self.cast(places, result.dtype)
            case "cumsum":
                return self.node("CumSum", *inputs, params["axis"], reverse=int(params["reverse"]))
            case "top_k":
                axis = params.get("axis", -1)
                values, places = self.nodes(2, "TopK", *inputs, [params["k"]], axis=axis)
                return values, self.cast(places, np.int32)
            case "sort":
                return self._sort(inputs, params["dimension"], params["num_keys"])
            case "while":
                return self._loop(inputs, **params)
        raise UserError(
            f"The model uses JAX's operation '{name}', which the ONNX export lacks. "
            "--format=stablehlo has them all."
        )

    def _ordered(self, x: str) -> str:
        return self.cast(x, np.int32) if self._types[x].dtype == bool else x

    def _sort(self, inputs: list[str], axis: int, keys: int) -> list[str]:
        """`TopK` keeps ties in their order, so it sorts key by key, the last first."""
        types = [self._types[x] for x in inputs]
        for key in reversed(range(keys)):
            count, by = [types[key].shape[axis]], self._ordered(inputs[key])
            _, order = self.nodes(2, "TopK", by, count, axis=axis, largest=0)
            inputs = [self.node("GatherElements", x, order, axis=axis) for x in inputs]
            self._types |= zip(inputs, types, strict=True)
        return inputs

    def _loop(self, inputs: list[str], **params: Any) -> list[str]:
        goes_on, turn = scalar_loop(**params)
        fixed = params["cond_nconsts"] + params["body_nconsts"]
        inner, given, state = Graph(self), inputs[:fixed], inputs[fixed:]

        def body(_count: str, _condition: str, *old: str) -> list[str]:
            new = inner.call(turn, *given, *old)
            return [*inner.call(goes_on, *given, *new), *new]

        own = [jax.ShapeDtypeStruct((), np.dtype(kind)) for kind in (np.int64, bool)]
        graph = inner.closed([*own, *(self._types[x] for x in state)], body)
        return self.nodes(len(state), "Loop", "", *self.call(goes_on, *inputs), *state, body=graph)
