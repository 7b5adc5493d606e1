"""Whether the two sides of a race did the same work. A difference raises an `AssertionError`."""

import numpy as np

_BEST = 10


def same_numbers(ours: object, theirs: object, tolerance: float) -> None:
    np.testing.assert_allclose(np.array(ours), np.array(theirs), rtol=tolerance)


def same_terms(ours: dict, theirs: dict, tolerance: float) -> None:
    """Each term of the loss, and the norm of the gradient."""
    assert {*theirs} == {"gradient_norm", *(name for name in ours if name.startswith("loss/"))}
    for name, value in theirs.items():
        same_numbers(ours[name], value, tolerance)


def same_detections(
    ours: list[dict], theirs: list[dict], tolerance: float, pixels: float = 1.0, share: float = 1.0
) -> None:
    """In each image the best scores agree, and a `share` of those boxes have a twin of their class.

    Nearly equal scores may swap places, so a twin may have any rank. At a lower precision that
    also changes what NMS keeps, so some have none.
    """
    twinned = []
    for own, other in zip(ours, theirs, strict=True):
        count = min(_BEST, len(own["scores"]), len(other["scores"]))
        assert count >= 3, "NMS had too little to do"
        same_numbers(own["scores"][:count], other["scores"][:count], tolerance)
        apart = abs(np.array(own["boxes"])[:count, None] - other["boxes"]).max(-1)
        twins = np.equal.outer(own["labels"][:count], other["labels"]) & (apart <= pixels)
        twinned += twins.any(1).tolist()
        if "mask" in own and twins[0, 0]:  # The area of the best detection's.
            np.testing.assert_allclose(own["mask"], other["mask"], rtol=10 * tolerance, atol=2)
    assert np.mean(twinned) >= share, f"Only {np.mean(twinned):.0%} of the detections have a twin"
