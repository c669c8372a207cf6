"""Decode an image and cut it into blocks of pixels, as transformers' Gemma4ImageProcessorPil."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from gemma4_yoco.errors import InputError, PromptError
from gemma4_yoco.media.config import VisionConfig
from gemma4_yoco.media.item import Item

MAX_PIXELS = 2**26  # a 64-megapixel photo passes
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow's other decoders are never reached

_UPRIGHT: dict[Any, Image.Transpose] = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def image_item(source: Any, config: VisionConfig, budget: int) -> Item:
    """`source` is a file's bytes, a Pillow image, or an array `[height, width, channels]`."""
    image, side = _rgb(source), config.block_size
    rows, columns = grid_for(image.height, image.width, side, budget)
    if max(rows, columns) > config.max_blocks:
        raise PromptError(f"is too narrow: the model has {config.max_blocks} positions a side")
    pixels = np.asarray(image.resize((columns * side, rows * side), Image.Resampling.BICUBIC))
    blocks = pixels.reshape(rows, side, columns, side * 3).swapaxes(1, 2)
    return Item(config, np.ascontiguousarray(blocks).reshape(rows * columns, -1), columns)


def grid_for(height: int, width: int, side: int, budget: int) -> tuple[int, int]:
    """The most rows and columns of blocks, at the image's aspect ratio, that the budget allows."""
    scale = math.sqrt(budget * side**2 / (height * width))
    rows, columns = math.floor(scale * height / side), math.floor(scale * width / side)
    if not rows:
        return 1, min(width // height, budget)
    return (rows, columns) if columns else (min(height // width, budget), 1)


def _rgb(source: Any) -> Image.Image:
    """Upright, and of an animation the first frame. As in transformers, alpha is dropped."""
    with _decoding():
        image = _opened(source)
        if not 0 < image.width * image.height <= MAX_PIXELS:
            size = f"{image.width} x {image.height}"
            raise PromptError(f"has {size} pixels; the limit is from 1 to {MAX_PIXELS:,}")
        image = _upright(image)
        if image.mode.startswith("I;16"):  # Pillow would clip it to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode == "P":  # Pillow warns if a palette's alpha is dropped at once
            image = image.convert("RGBA")
        return image if image.mode == "RGB" else image.convert("RGB")


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the tags again, and fails on any of an odd type."""
    image.load()
    turn = None
    with suppress(SyntaxError, struct.error):  # viewers ignore a block that is not EXIF too
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation))
    return image if turn is None else image.transpose(turn)


def _opened(source: Any) -> Image.Image:
    """Of a file, it reads the header alone."""
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, bytes):
        return Image.open(io.BytesIO(source), formats=FORMATS)
    array = np.asarray(source) if hasattr(source, "__array__") else None
    if array is None or array.dtype != np.uint8 or array.shape[2:] not in ((), (3,), (4,)):
        raise PromptError(
            "must be a URL, a path, bytes, a Pillow image or a uint8 array [height, width, 3]"
        )
    return Image.fromarray(array)


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise PromptError(f"has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise PromptError("is damaged, or is no PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # Pillow's decoders raise many types
        raise PromptError(f"is damaged: {error}") from error
