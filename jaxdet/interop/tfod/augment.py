"""`data_augmentation_options`, as jaxdet's augmentations."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxdet.interop.tfod.layers import Section
from jaxdet.interop.tfod.pipeline import Fields

# The least shares of an object that SSD's crops cover, one of which is drawn for each image.
_COVERED = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
_Translation = Callable[[Fields], Section | list[Section]]


def _clipping(crop: Fields) -> None:
    if not crop.clip_boxes:
        raise crop.refuse("clip_boxes", "Boxes are always clipped.")


def _crop(crop: Fields, aspect: float = 0.0) -> Section:
    _clipping(crop)
    return dict(
        covered=crop.min_object_covered,
        aspect=(aspect, aspect) if aspect else (crop.min_aspect_ratio, crop.max_aspect_ratio),
        area=(crop.min_area, crop.max_area),
        min_visible=crop.overlap_thresh,
        skip=crop.random_coef,
    )


def _padding(owner: Fields, color: Sequence[float]) -> Section:
    return dict(
        pad=(owner.min_padded_size_ratio or (1.0, 1.0), owner.max_padded_size_ratio or (2.0, 2.0)),
        fill=color,
    )


def _crops(choices: Sequence[Section]) -> Section:
    return dict(name="covering_crop", choices=tuple(choices))


def _usual_crops(shares: Sequence[float] = _COVERED, **more: Any) -> list[Section]:
    usual = dict(aspect=(0.5, 2.0), skip=0.15) | more
    return [dict(covered=share, min_visible=share, **usual) for share in shares]


def _ssd_crop_pad(x: Fields) -> Section:
    own = [
        _crop(op) | _padding(op, (op.pad_color_r, op.pad_color_g, op.pad_color_b))
        for op in x.operations
    ]
    return _crops(own or _usual_crops(_COVERED[1:], pad=((1.0, 1.0), (2.0, 2.0))))


def _ssd_crop_to_aspect(x: Fields) -> list[Section]:
    aspect = (x.aspect_ratio,) * 2
    own = [_crop(op, x.aspect_ratio) for op in x.operations]
    return [_crops(own or _usual_crops(aspect=aspect)), _to_aspect(x.aspect_ratio, 0.3)]


def _to_aspect(ratio: float, min_visible: float) -> Section:
    return dict(name="crop_to_aspect", aspect=(ratio, ratio), min_visible=min_visible)


def _crop_to_aspect(x: Fields) -> Section:
    _clipping(x)
    return _to_aspect(x.aspect_ratio, x.overlap_thresh)


def _pad(x: Fields) -> Section:
    least, most = (x.min_image_height, x.min_image_width), (x.max_image_height, x.max_image_width)
    return dict(name="pad", least=least, most=most, fill=x.pad_color)


def _distort_color(x: Fields) -> list[Section]:
    if x.color_ordering not in (0, 1):
        raise x.refuse("color_ordering", "Give 0 or 1.")
    saturation, hue = dict(name="saturation", factors=(0.5, 1.5)), dict(name="hue", shift=0.2)
    contrast = dict(name="contrast", factors=(0.5, 1.5))
    rest: list[Any] = (
        [contrast, saturation, hue] if x.color_ordering else [saturation, hue, contrast]
    )
    return [dict(name="brightness", shift=32 / 255), *rest]


def _jitter_boxes(x: Fields) -> Section:
    ranges = {"DEFAULT": (-x.ratio, x.ratio), "EXPAND": (0.0, x.ratio), "SHRINK": (-x.ratio, 0.0)}
    if x.jitter_mode not in ranges:
        raise x.refuse("jitter_mode", "Give DEFAULT, EXPAND or SHRINK.")
    return dict(name="jitter_boxes", growth=ranges[x.jitter_mode])


_TRANSLATIONS: dict[str, _Translation] = {
    "random_horizontal_flip": lambda x: dict(
        name="flip", horizontal=x.probability, swap_sides=False
    ),
    "random_vertical_flip": lambda x: dict(name="flip", horizontal=0.0, vertical=x.probability),
    "random_rotation90": lambda x: dict(name="quarter_turn", probability=x.probability, most=1),
    "random_crop_image": lambda x: _crops([_crop(x)]),
    "random_crop_pad_image": lambda x: _crops([_crop(x) | _padding(x, x.pad_color)]),
    "random_crop_to_aspect_ratio": _crop_to_aspect,
    "ssd_random_crop": lambda x: _crops([*map(_crop, x.operations)] or _usual_crops()),
    "ssd_random_crop_pad": _ssd_crop_pad,
    "ssd_random_crop_fixed_aspect_ratio": _ssd_crop_to_aspect,
    "random_pad_image": _pad,
    "random_absolute_pad_image": lambda x: dict(
        name="pad", by=(x.max_height_padding or 1, x.max_width_padding or 1), fill=x.pad_color
    ),
    "random_square_crop_by_scale": lambda x: dict(
        name="square_crop",
        scales=(x.scale_min, x.scale_max),
        count=x.num_scales,
        border=x.max_border,
    ),
    "random_scale_crop_and_pad_to_square": lambda x: dict(
        name="large_scale_jitter", scales=(x.scale_min, x.scale_max), size=x.output_size
    ),
    "random_image_scale": lambda x: dict(
        name="rescale", scales=(x.min_scale_ratio, x.max_scale_ratio)
    ),
    "random_jitter_boxes": _jitter_boxes,
    "random_adjust_brightness": lambda x: dict(name="brightness", shift=x.max_delta),
    "random_adjust_contrast": lambda x: dict(name="contrast", factors=(x.min_delta, x.max_delta)),
    "random_adjust_saturation": lambda x: dict(
        name="saturation", factors=(x.min_delta, x.max_delta)
    ),
    "random_adjust_hue": lambda x: dict(name="hue", shift=x.max_delta),
    "random_distort_color": _distort_color,
    "random_rgb_to_gray": lambda x: dict(name="greyscale", probability=x.probability),
    "adjust_gamma": lambda x: dict(name="gamma", powers=(x.gamma, x.gamma), gain=x.gain),
    "random_pixel_value_scale": lambda x: dict(name="speckle", factors=(x.minval, x.maxval)),
    "random_black_patches": lambda x: dict(
        name="black_patches",
        count=x.max_black_patches,
        probability=x.probability,
        size=x.size_to_image_ratio,
    ),
    "random_patch_gaussian": lambda x: dict(
        name="noise_patch",
        sizes=(x.min_patch_size, x.max_patch_size),
        deviations=(x.min_gaussian_stddev, x.max_gaussian_stddev),
        skip=x.random_coef,
    ),
    "random_jpeg_quality": lambda x: dict(
        name="jpeg", qualities=(x.min_jpeg_quality, x.max_jpeg_quality), skip=x.random_coef
    ),
}


def augmentations(steps: Sequence[Fields]) -> tuple[Section, ...]:
    sections = []
    for step in steps:
        name, settings = step.choice(*_TRANSLATIONS)
        own = _TRANSLATIONS[name](settings)
        sections += own if isinstance(own, list) else [own]
    return tuple(sections)
