"""Gemma 4's vision and audio towers, which turn an `Item` into soft tokens."""
