"""What an augmentation may know beyond its own example."""

from collections.abc import Callable
from typing import NamedTuple

from jaxdet.data.dataset import Example


class Context(NamedTuple):
    """Given to an augmentation whose third parameter is called `context`."""

    class_names: tuple[str, ...]
    # A random training example, after the augmentations that come earlier in the list. It is drawn
    # with the same generator, so the result is still a function of that alone.
    draw: Callable[[], Example]
    canvas: tuple[int, int]  # The height and width of the network's input at this step.
