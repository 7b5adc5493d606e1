"""Flax Linen networks: layers, backbones, necks, heads, and their pretrained weights."""
