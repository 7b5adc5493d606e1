"""Records what the TF Object Detection API computes for `inputs.py`, and some of its checkpoints.

Run it in this folder, once on TensorFlow 1.15 and once on 2.15. Names of cases may follow.
"""

import json
import os
import sys

import inputs
import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from object_detection.builders import model_builder
from object_detection.protos import pipeline_pb2

TF1 = tf.__version__.startswith("1")


def run(text, training):
    config = text_format.Merge(text, pipeline_pb2.TrainEvalPipelineConfig()).model
    model = model_builder.build(config, is_training=training)
    images, sizes = model.preprocess(tf.constant(inputs.image()[None], tf.float32))
    # Boxes are shares of the padded image. Each mask is the left two thirds of its box.
    sides = tf.unstack(tf.shape(images)[1:3])
    scale = tf.cast(tf.tile(sizes[0, :2] / sides, [2]), tf.float32)
    boxes = inputs.BOXES * scale
    y1, x1, y2, x2 = (boxes[:, i, None, None] for i in range(4))
    y, x = ((tf.cast(tf.range(n), "float32") + 0.5) / tf.cast(n, "float32") for n in sides)
    masks = (y[:, None] > y1) & (y[:, None] < y2) & (x > x1) & (x < (x1 + 2 * x2) / 3)
    model.provide_groundtruth([boxes], [tf.one_hot(inputs.LABELS, 3)], [tf.cast(masks, "float32")])
    if not TF1:
        model.predict(images, sizes)  # This makes the variables.
        for x in model.variables:
            x.assign(inputs.weights(x.name[:-2], x.shape.as_list()))
    raw, found = model.predict(images, sizes), {}
    if training or config.HasField("ssd"):
        found.update(model.loss(raw, sizes))
        found["Loss/regularization_loss"] = tf.add_n(model.regularization_losses())
    if not training:
        final = model.postprocess(raw, sizes)
        keys = "detection_boxes", "detection_scores", "detection_classes", "detection_masks"
        found.update({key: final[key][0] for key in keys if key in final})
        if config.HasField("ssd"):
            keys = "box_encodings", "class_predictions_with_background"
            found.update({key: raw[key][0, ::7] for key in keys})
    if not TF1:
        return {key: x.numpy() for key, x in found.items()}, model.variables, model
    session, variables = tf.Session(), tf.global_variables()
    for x in variables:
        x.load(inputs.weights(x.name[:-2], x.shape.as_list()), session)
    return session.run(found), variables, session


def save_tf1(folder, variables, session):
    """A training checkpoint with slots and averages; and a backbone in the one-file format."""
    tf.train.get_or_create_global_step()
    loss = tf.add_n(tf.get_collection(tf.GraphKeys.REGULARIZATION_LOSSES))
    tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
    averages = tf.train.ExponentialMovingAverage(0.9)
    averages.apply(tf.trainable_variables())
    session.run(tf.variables_initializer([x for x in tf.global_variables() if x not in variables]))
    session.run([averages.average(x).assign(0.5 * x) for x in tf.trainable_variables()])
    options = dict(write_meta_graph=False, write_state=False)
    tf.train.Saver().save(session, folder + "/model.ckpt-7", **options)
    own = {x.op.name.split("/", 1)[1]: x for x in variables if x.op.name.startswith("Feature")}
    own = {name: x for name, x in own.items() if "_Conv2d_" not in name}
    tf.train.Saver(own, write_version=1).save(session, folder + "/classification.ckpt", **options)


def save_tf2(folder, variables, model):
    """A training checkpoint with slots and averages; and a backbone."""
    optimizer = tf.keras.optimizers.legacy.SGD(0.0, 0.9)
    trained = model.trainable_variables
    optimizer.apply_gradients([(tf.zeros_like(x), x) for x in trained])
    for x in trained:
        optimizer.add_slot(x, "average").assign(0.5 * x)
    tf.train.Checkpoint(step=tf.Variable(7), model=model, optimizer=optimizer).write(
        folder + "/ckpt-7"
    )
    backbone = model.restore_from_objects("classification")
    tf.train.Checkpoint(**backbone).write(folder + "/classification/mobilenet.ckpt-1")


for name, text in {**inputs.CONFIGS, **inputs.SAVED}.items():
    if name.startswith("tf1") == TF1 and name in (sys.argv[1:] or [name]):
        arrays = {}
        for training in [True] * ("faster_rcnn {" in text) + [False]:
            tf.reset_default_graph() if TF1 else tf.keras.backend.clear_session()
            found, variables, owner = run(text, training)
            arrays.update(found)
        listing = json.dumps({x.name[:-2]: x.shape.as_list() for x in variables})
        np.savez_compressed(name, variables=np.frombuffer(listing.encode(), np.uint8), **arrays)
        print(name, {key: x for key, x in arrays.items() if key.startswith("Loss")})
        if name in inputs.SAVED:
            os.makedirs(name, exist_ok=True)
            (save_tf1 if TF1 else save_tf2)(name, variables, owner)
