"""The layers that all families share: Flax NNX modules with weights and no mutable state."""
