"""Two conventions that data, detectors and scoring share. Unlike `structs`, they need no JAX."""

ANY_CLASS = -1  # The label of an ignore region that holds for every class.


def detection_limit(objects: int) -> int:
    """The detections to keep where images hold up to so many objects: the next whole hundred."""
    return max(100, -(-objects // 100) * 100)
