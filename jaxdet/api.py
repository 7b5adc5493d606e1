"""The Python entry points. The commands call these same functions."""

import os

from ml_collections import ConfigDict

from jaxdet.config import complete
from jaxdet.config_files import Overrides, load_config, override
from jaxdet.errors import UserError, first_few
from jaxdet.inference import Model, abstract_variables
from jaxdet.parts import watch_imports
from jaxdet.runtime import tune_process
from jaxdet.training import loop
from jaxdet.training.checkpoints import read_variables
from jaxdet.training.start import stored_weights
from jaxdet.training.workdir import Workdir
from jaxdet.transfer import shapes

PathLike = str | os.PathLike[str]


def _given(config: ConfigDict | PathLike) -> ConfigDict:
    return load_config(config) if isinstance(config, str | os.PathLike) else complete(config)


def train(config: ConfigDict | PathLike, workdir: PathLike) -> Model:
    """Train and evaluate, or resume. Returns the model that `load(workdir)` gives."""
    tune_process()
    config = _given(config)
    loop.train(config, Workdir(workdir), stored_weights)
    return load(workdir, config=config)


def load(
    workdir: PathLike,
    *,
    checkpoint: int | str = "best",
    overrides: Overrides | None = None,
    config: ConfigDict | PathLike | None = None,
    trust_code: bool = False,
) -> Model:
    """Open a trained model. Needs neither its data nor the network.

    Args:
        checkpoint: `best` (the latest, where no best is kept), `latest`, or a step.
        overrides: Fields to change, such as `{"model.nms.iou_threshold": 0.6}`.
        config: The run's config, given again to vouch for the modules that it names.
        trust_code: Import whatever modules the workdir names.
    """
    tune_process()
    folder = Workdir(workdir)
    with watch_imports() as vouched:
        if config is not None:
            _given(config)
    vouched |= set(map(str, (overrides or {}).values()))  # Such as `model.backbone=mine.Net`.
    with watch_imports(allowed=None if trust_code else vouched):
        stored = complete(folder.read_config())
    resolved = override(stored, overrides or {})
    step, variables = read_variables(folder, checkpoint, averaged=resolved.train.ema > 0)
    model = Model(resolved, variables, step)
    wanted = shapes(abstract_variables(resolved, model.detector))
    found = shapes(variables)
    if misfits := [
        f"{name} is {found.get(name, 'absent')}, not {wanted.get(name, 'absent')}"
        for name in {**wanted, **found}
        if found.get(name) != wanted.get(name)
    ]:
        raise UserError(
            f"The weights in {workdir} do not fit the config: {first_few(misfits, 3)}.\n"
            "A trained model's architecture cannot be overridden."
        )
    return model
