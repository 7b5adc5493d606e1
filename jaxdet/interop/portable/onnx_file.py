"""An ONNX model, for any batch size: a `Scan` of the function over the images."""

import json

import jax
import onnx
import onnxruntime
from onnx import helper

from jaxdet.errors import UserError
from jaxdet.interop.portable.function import Arrays, Function
from jaxdet.interop.portable.onnx_graph import OPSET, Graph, typed
from jaxdet.version import __version__


def written(function: Function, example: Arrays) -> bytes:
    inputs = {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in example.items()}
    outputs = jax.eval_shape(function.one, *inputs.values())  # By name, as its results flatten.
    if sum(x.nbytes for x in jax.tree.leaves(function.model.variables)) > 0.95 * 2**31:
        raise UserError(
            "These weights do not fit in the 2 GiB of an ONNX file. Use another format."
        )
    one = Graph()
    body = one.closed([*inputs.values()], lambda *names: one.call(function.one, *names))
    scan = helper.make_node("Scan", [*inputs], [*outputs], body=body, num_scan_inputs=len(inputs))
    given, results = (
        [typed(name, x.dtype, ("batch", *x.shape)) for name, x in arrays.items()]
        for arrays in (inputs, outputs)
    )
    model = helper.make_model_gen_version(
        helper.make_graph([scan], "detector", given, results),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="jaxdet",
        producer_version=__version__,
    )
    helper.set_model_props(model, {k: json.dumps(x) for k, x in function.description().items()})
    onnx.checker.check_model(model)
    return model.SerializeToString()


def run(content: bytes, inputs: Arrays) -> Arrays:
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))
