"""Records TensorFlow 2's colour changes, crop windows and fake quantisation. Run it here."""

import inputs
import numpy as np
import tensorflow as tf

image = inputs.image()[::10, ::10].astype("f4") / 255
changes = {
    "brightness": tf.image.adjust_brightness(image, 0.15),
    "contrast": tf.image.adjust_contrast(image, 1.4),
    "saturation": tf.image.adjust_saturation(image, 1.4),
    "hue": tf.image.adjust_hue(image, 0.15),
    "gamma": tf.image.adjust_gamma(image, 1.4, 1.1),
}
arrays = {name: 255 * np.clip(x, 0, 1) for name, x in changes.items()}

tf.random.set_seed(0)
for name, (covered, aspect, area) in inputs.CROPS.items():
    draws = (
        tf.image.sample_distorted_bounding_box(
            (120, 150, 3), inputs.BOXES[None], 0, covered, aspect, area, 100
        )[2]
        for _ in range(20_000)
    )
    windows = np.array([window[0, 0] for window in draws])
    measures = np.hstack([windows, windows[:, 2:] - windows[:, :2]])
    arrays[name] = np.quantile(measures, [0.1, 0.3, 0.5, 0.7, 0.9], 0)

arrays["values"] = np.random.RandomState(0).uniform(-3, 7, 200).astype("f4")
for name, narrow in ("activations", False), ("weights", True):
    values = tf.constant(arrays["values"])
    with tf.GradientTape() as tape:
        tape.watch(values)
        rounded = tf.quantization.fake_quant_with_min_max_args(values, -1.3, 5.9, 8, narrow)
    arrays[name], arrays[f"{name}_gradient"] = rounded, tape.gradient(rounded, values)
np.savez_compressed("operations", **arrays)
