"""Published files in, a filled model out."""

from gemma4_yoco.checkpoint.source import Checkpoint, open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
