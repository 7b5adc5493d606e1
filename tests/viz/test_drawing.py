import numpy as np

from jaxdet import Instances
from jaxdet.viz.drawing import class_color, draw


def test_boxes_are_drawn_where_they_are_and_padding_is_not():
    image = np.zeros((100, 200, 3), np.uint8)
    rows = Instances.of([[20, 40, 60, 90], [120, 40, 160, 90]], [1, 0]).replace(
        valid=np.array([True, False])
    )
    picture = draw(image, rows, ["a", "猫"])
    assert tuple(picture[70, 20]) == tuple(picture[89, 40]) == class_color(1)
    assert not picture[50:85, 25:55].any()
    assert not picture[:, 100:].any()
    assert not image.any()
    assert tuple(draw(image, rows, ["a", "b"], sides=(400, 400))[140, 40]) == class_color(1)


def test_a_caption_is_not_hidden_by_a_better_one():
    rows = Instances.of([[20, 40, 160, 90]] * 2, [0, 1], scores=np.array([0.9, 0.8]))
    picture = draw(np.zeros((100, 200, 3), np.uint8), rows, ["a", "b"])
    assert (tuple(picture[25, 21]), tuple(picture[42, 21])) == (class_color(0), class_color(1))
