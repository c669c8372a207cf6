"""Speculative decoding: drafters, and the step that verifies their tokens."""
