"""Reads configs and weights from the hub, a folder or a preset, and converts them."""

from gemma4_yoco.checkpoint.opening import open_checkpoint
from gemma4_yoco.checkpoint.source import Checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
