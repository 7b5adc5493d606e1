"""What a run holds and what a step sees: metrics, state, batches, outputs and gradients."""

from typing import Any

import jax
import numpy as np
import pandas as pd
from flax.traverse_util import flatten_dict

from jaxdet import api, devices
from jaxdet.data import loader
from jaxdet.data.dataset import Dataset
from jaxdet.data.splits import Splits
from jaxdet.errors import UserError, first_few
from jaxdet.inference import Model
from jaxdet.structs import Batch, Variables
from jaxdet.training import start
from jaxdet.training.journal import read_rows
from jaxdet.training.step import TrainState, make_gradients
from jaxdet.training.workdir import Workdir
from jaxdet.transfer import shapes


def metrics(workdir: api.PathLike) -> pd.DataFrame:
    """`metrics.jsonl`, by step. A figure that was not measured at a step is NaN there."""
    run = Workdir(workdir)
    run.read_config()  # It refuses a folder that is not a run's.
    return pd.DataFrame(read_rows(run) or {"step": []}).set_index("step")


def state(workdir: api.PathLike, checkpoint: int | str = "latest", **options: Any) -> TrainState:
    """With `variables`, `optimizer` and `average`. `options` are those of `load`."""
    model = api.load(workdir, checkpoint=checkpoint, **options)
    return start.resumed(model.config, model.detector, Workdir(workdir), model.step)[0]


def batch(model: Model, step: int = 0, dataset: Dataset | None = None) -> Batch:
    """That of a step of its training, counted from 0; or as another dataset would give it."""
    dataset = Splits(model.config).for_training() if dataset is None else dataset
    dataset = dataset.for_model(model.config.data.class_names)
    return loader.train_batches(dataset, model.config)[step]


def outputs(model: Model, batch: Batch, train: bool = False) -> Any:
    """What `Detector.apply` gives, before any loss or decoding."""

    @jax.jit
    def apply(variables: Variables, batch: Batch) -> Any:
        context = dict(train=train, step=model.step, key=jax.random.key(0), truth=batch.truth)
        return model.detector.apply(variables, batch.images, batch.sizes, **context)[0]

    return apply(model.variables, batch)


def _norms(depth: int | None, **trees: Any) -> pd.DataFrame:
    """The norms of two trees by layer and in all, and the first over the second."""
    squares = pd.DataFrame(
        {
            column: {
                path: np.nan if x is None else np.square(x, dtype=float).sum()
                for path, x in flatten_dict(jax.device_get(tree), sep="/").items()
            }
            for column, tree in trees.items()
        }
    )
    layers = squares.groupby(lambda path: "/".join(path.split("/")[:depth])).sum(min_count=1)
    layers.loc["(all)"] = squares.sum()
    norms = layers.pow(0.5).rename_axis("layer")
    return norms.assign(ratio=norms.iloc[:, 0] / norms.iloc[:, 1])


def gradient_norms(
    model: Model, examples: Batch | None = None, depth: int | None = 2
) -> pd.DataFrame:
    """By layer to that depth, in training mode, on a batch: by default the first of its training.

    A `depth` of None gives each array its own row. Frozen parameters have no gradient.
    """
    examples, config = batch(model) if examples is None else examples, model.config
    gradients, _ = devices.jit(make_gradients(config, model.detector))(
        model.variables, examples, model.step, np.uint32(config.seed)
    )
    return _norms(depth, gradient=gradients, weights=model.variables["params"])


def difference(
    a: Model | api.PathLike, b: Model | api.PathLike, depth: int | None = 2
) -> pd.DataFrame:
    """How far the variables moved from one model to another, by collection and layer."""
    first, second = (
        jax.device_get((x if isinstance(x, Model) else api.load(x)).variables) for x in (a, b)
    )
    if unlike := sorted({name for name, _ in shapes(first).items() ^ shapes(second).items()}):
        raise UserError(f"These are not of one network: they differ in {first_few(unlike, 3)}.")
    change = jax.tree.map(np.subtract, second, first)
    return _norms(depth and depth + 1, change=change, before=first)
