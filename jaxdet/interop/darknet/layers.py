"""From a cfg's sections to `model.layers`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic

from jaxdet.data.files import read_lines
from jaxdet.data.options import ReadOptions
from jaxdet.detectors.yolo.network import HEADS, LAYERS, heads_of
from jaxdet.detectors.yolo.scale import Fork
from jaxdet.errors import UserError, suggest
from jaxdet.interop.darknet.sections import Section
from jaxdet.parts import explain

log = logging.getLogger(__name__)

Layer = dict[str, Any]

RENAMED = {"source": "from"}  # From a layer's setting to its key.
WIDTHS = {"convolutional": "filters", "connected": "output"}
# Settings that are not written as one plain value.
_OWN_WAYS = {"name", "anchors", "tree", "map", "rule", "layers", "mask"}
_REQUIRED: dict[str, Layer] = {"route": {"layers": (0,)}, "shortcut": {"source": 0}}

# Keys that change nothing here: they do nothing in Darknet, tune its speed, or limit its boxes.
_IDLE = {
    *("absolute", "classfix", "log", "sqrt", "max", "show_details", "bin_output", "noloss"),
    *("stream", "wait_stream", "mask_scale", "thresh", "nms_threshold"),  # The last are OpenCV's.
}
# Keys that change only how a network learns, by the value at which they are off.
_UNFOLLOWED = {
    **dict.fromkeys(("focal_loss", "label_smooth_eps", "objectness_smooth", "dropblock"), "0"),
    **dict.fromkeys(("grad_centr", "assisted_excitation", "clip", "onlyforward"), "0"),
    **dict.fromkeys(("train_only_bn", "dont_update", "burnin_update"), "0"),
    **dict.fromkeys(("cls_normalizer", "delta_normalizer", "uc_normalizer"), "1"),
    **dict.fromkeys(("counters_per_class", "dropblock_size", "dropblock_size_abs"), ""),
    "iou_thresh_kind": "iou",
}
# Keys that would change the network, by the value at which they do not.
_UNSUPPORTED = {
    **dict.fromkeys(("antialiasing", "new_coords", "coordconv", "maxpool_depth", "flipped"), "0"),
    **dict.fromkeys(("dontload", "dontsave", "dontloadscales", "background", "spatial"), "0"),
    **dict.fromkeys(("flatten", "extra", "reorg"), "0"),
    "dilation": "1",
    "weights_type": "none",
}


def defaults_of(name: str) -> Layer:
    return LAYERS.complete({"name": name, **_REQUIRED.get(name, {})})


def read_layer(section: Section, fork: Fork) -> Layer:
    name = section.name
    if name not in LAYERS.choices:
        raise section.fault(
            "", f"jaxdet has no layer [{name[:40]}]. {suggest(name, LAYERS.choices)}"
        )
    layer: Layer = {"name": name}
    for setting, default in defaults_of(name).items():
        key = RENAMED.get(setting, setting)
        if key not in section.entries:
            if setting in _REQUIRED.get(name, ()):
                raise section.fault("", f"[{name}] needs {key}=.")
        elif setting in ("layers", "mask"):
            layer[setting] = section.numbers(key, int)
        elif isinstance(default, bool):
            layer[setting] = section.number(key, 0.0) != 0
        elif setting not in _OWN_WAYS:
            read = section.text if isinstance(default, str) else section.number
            layer[setting] = read(key, default)
    if name in HEADS:
        layer |= _head_settings(section, fork)
    try:
        return LAYERS.complete(layer)
    except pydantic.ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise section.fault(RENAMED.get(key, key), explain(error, f"[{name}]")) from None


def _head_settings(section: Section, fork: Fork) -> Layer:
    coords = section.number("coords", 1 if section.name == "detection" else 4)
    if coords != 4:
        raise section.fault("coords", f"coords is {coords}, but a box has 4. Write coords=4.")
    if section.name == "detection":
        return {}
    count, values = section.number("num", 1), section.numbers("anchors", float)
    if not 0 < count <= 1000:
        raise section.fault("num", f"num is {count}. Give the number of anchors.")
    if 0 < len(values) < 2 * count:
        cause = f"anchors has {len(values)} numbers, but num={count} needs {2 * count}."
        raise section.fault("anchors", f"{cause} Put a comma between each two.")
    if len(values) > 2 * count:
        log.warning("%s: only the first num=%d anchors count.", section.place("anchors"), count)
    settings: Layer = {"anchors": values[: 2 * count] or (0.5,) * 2 * count}
    if section.name == "region":
        return settings | {
            "tree": _last_column(section, "tree"),
            "map": _last_column(section, "map"),
        }
    normalizer = section.number("iou_normalizer", 0.75 if fork == "alexeyab" else 1.0)
    return settings | {"rule": fork, "iou_normalizer": normalizer}


def _last_column(section: Section, key: str) -> tuple[int, ...]:
    """Of the file that a key names. Darknet is run beside its cfg, or in the folder above."""
    if not (written := section.text(key).replace("\\", "/")):
        return ()
    home, given = section.path.absolute().parent, Path(written).expanduser()
    tries = home / given, home.parent / given, given, home / given.name
    if not (file := next((path for path in tries if path.is_file()), None)):
        raise section.fault(key, f"there is no file {written}. Mend the path.")
    try:
        return tuple(int(line.split()[-1]) for line in read_lines(file, ReadOptions()))
    except UserError:
        raise
    except ValueError:
        raise section.fault(key, f"each line of {file} must end in a node's number.") from None


def stated_classes(sections: Sequence[Section], layers: Sequence[Layer]) -> int:
    """Those of the heads. The layer before each is checked, and then left to follow the data."""
    classes = 0
    for index, head in heads_of(layers).items():
        section, before = sections[index], layers[index - 1]
        own = section.number("classes", 1 if section.name == "detection" else 20)
        if own < 1:
            raise section.fault("classes", f"classes is {own}. Give 1 or more.")
        if own != (expected := len(layers[index].get("tree", ())) or classes or own):
            raise section.fault(
                "classes", f"classes is {own}, but its tree or an earlier head has {expected}."
            )
        classes, key = own, WIDTHS.get(before["name"])
        if index and key and (key == "output") == (section.name == "detection"):
            if before[key] != head.channels(classes):
                raise sections[index - 1].fault(
                    key,
                    f"{key} is {before[key]}, but the [{section.name}] at line {section.line}, "
                    f"with classes={classes}, needs {key}={head.channels(classes)}.",
                )
            before[key] = 0
    return classes


def check_unread(sections: Sequence[Section]) -> None:
    """Stop at a key that may change the network, and tell of those that change its training."""
    unfollowed = {}
    for section in sections:
        for key in section.unread(_IDLE):
            off, text = _UNFOLLOWED.get(key, _UNSUPPORTED.get(key)), section.entries[key].text
            if text and off in (text, text.rstrip("0").removesuffix(".")):  # `1.0` is `1`.
                continue
            if key in _UNFOLLOWED:
                unfollowed[section.entries[key].line] = key
            elif key in _UNSUPPORTED:
                raise section.fault(key, f"jaxdet does not support {key}={text[:40]}.")
            else:
                known = [RENAMED.get(name, name) for name in defaults_of(section.name)][1:]
                raise section.fault(
                    key,
                    f"[{section.name}] has no key '{key[:40]}' in jaxdet, and it may change the "
                    f"network.\n{suggest(key, known) if known else ''} If it does not, delete it.",
                )
    if unfollowed:
        warn_unfollowed(sections[0].path, unfollowed)


def warn_unfollowed(path: Path, keys: dict[int, str]) -> None:
    firsts = {key: line for line, key in sorted(keys.items(), reverse=True)}
    listing = ", ".join(f"{key[:40]} (line {line})" for key, line in reversed(firsts.items()))
    log.warning("%s: ignored, which can change only training: %s", path, listing)
