"""Whether the two sides of a race did the same work. A difference raises an `AssertionError`."""

import numpy as np

_BEST = 10


def same_numbers(ours: object, theirs: object, tolerance: float) -> None:
    np.testing.assert_allclose(np.array(ours), np.array(theirs), rtol=tolerance)


def same_detections(
    ours: list[dict], theirs: list[dict], tolerance: float, pixels: float | None = 1.0
) -> None:
    """In each image, the best scores agree, and each of their boxes has a twin of its class.

    Nearly equal scores may swap places, so a twin may have any rank. With `pixels` None, as at a
    precision that changes what NMS keeps, only the scores count.
    """
    for own, other in zip(ours, theirs, strict=True):
        count = min(_BEST, len(own["scores"]), len(other["scores"]))
        assert count >= 3, "NMS had too little to do"
        same_numbers(own["scores"][:count], other["scores"][:count], tolerance)
        if pixels is None:
            continue
        apart = abs(np.array(own["boxes"])[:count, None] - other["boxes"]).max(-1)
        alike = np.equal.outer(own["labels"][:count], other["labels"])
        assert (alike & (apart <= pixels)).any(1).all(), "A detection has no twin"
        if "mask" in own:  # The area of the best detection's.
            np.testing.assert_allclose(own["mask"], other["mask"], rtol=0.02, atol=2)
