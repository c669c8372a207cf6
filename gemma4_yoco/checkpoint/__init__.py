"""Reads configs and weights from the hub, a folder or a preset, and converts them."""

from gemma4_yoco.checkpoint.source import Checkpoint, open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
