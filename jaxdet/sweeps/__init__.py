"""What a config's `sweep()` is made of. A trial is a dictionary of overrides.

def sweep():
    return sweeps.product({"optimizer.learning_rate": (0.01, 0.03), "seed": range(3)})
"""

from jaxdet.sweeps.spaces import (
    Search,
    log_uniform,
    named,
    product,
    random,
    rates_and_seeds,
    uniform,
    zipped,
)

search = Search

__all__ = [
    "log_uniform",
    "named",
    "product",
    "random",
    "rates_and_seeds",
    "search",
    "uniform",
    "zipped",
]
