"""Hard negative mining against the focal loss, on BCCD: two cures for the many easy negatives.

    python main.py sweep --config=experiments/mining_or_focal.py --workdir=runs/study \\
        --config.data.path=path/to/bccd
"""

from ml_collections import ConfigDict

import jaxdet
from jaxdet import sweeps


def get_config() -> ConfigDict:
    """The default SSD, with the targets of 0 and 1 that both were made for."""
    return jaxdet.load_config("ssd", {"model.class_targets": "one"})


def sweep() -> list[dict]:
    losses = sweeps.named(
        mining={"model.class_loss": "softmax", "model.mining.negatives_per_positive": 3},
        focal={"model.class_loss": dict(name="focal", alpha=0.25, gamma=2.0)},
        neither={"model.class_loss": "sigmoid"},
    )
    # The focal loss is several times smaller than the others, which alone gives boxes more weight.
    balances = [{}, {"model.box_weight": 8}]
    return sweeps.product(losses, balances, {"seed": range(3)})
