"""The TensorFlow Object Detection API's files: `pipeline.config` and checkpoints."""
