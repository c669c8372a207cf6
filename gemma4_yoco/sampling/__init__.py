"""From logits to tokens, and the settings that govern it."""
