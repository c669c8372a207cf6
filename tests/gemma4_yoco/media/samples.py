"""Seeded images and clips, and the turns that scripts/tools/make_media_goldens.py answers."""

import numpy as np
from PIL import Image


def picture(seed, width=90, height=60):
    """Patches of colour under noise, so that both a pixel's place and its value count."""
    rng = np.random.RandomState(seed)
    coarse = rng.randint(0, 200, (height // 10 + 1, width // 10 + 1, 3))
    pixels = coarse.repeat(10, 0).repeat(10, 1)[:height, :width]
    return Image.fromarray((pixels + rng.randint(0, 56, pixels.shape)).astype(np.uint8))


def clip(seed, samples=17_003, rate=16_000):
    """A rising tone that swells and fades, over noise."""
    rng, time = np.random.RandomState(seed), np.arange(samples) / rate
    tone = np.sin(2 * np.pi * rng.uniform(200, 900) * time * (1 + time)) * np.sin(9 * time) / 2
    return (tone + rng.normal(0, 0.02, samples)).astype(np.float32)


def text(words):
    return {"type": "text", "text": words}


def image(*args):
    return {"type": "image", "image": picture(*args)}


def audio(*args):
    return {"type": "audio", "audio": clip(*args)}


CASES = {
    "image": [image(0), text("What is this?")],
    "again": [image(0), text("Say more of it.")],
    "other": [image(1), text("What is this?")],
    "images": [text("Compare"), image(2, 300, 411), image(3, 500, 5), text("and"), image(0)],
    "audio": [audio(0), text("Transcribe.")],
    "both": [audio(1, 5_281), image(4, 33, 200), text("Well?"), audio(2, 50_000)],
    "video": [{"type": "video", "video": [picture(5 + i) for i in range(3)], "fps": 0.03}],
}
