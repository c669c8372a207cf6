"""Decode a clip and compute its features, as transformers' Gemma4AudioFeatureExtractor."""

import io
import math
import re
from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Float, Float32

from gemma4_yoco.errors import PromptError
from gemma4_yoco.media.config import (
    FRAMES_PER_TOKEN,
    MEL_BINS,
    SAMPLE_RATE,
    AudioConfig,
    SamplesConfig,
)
from gemma4_yoco.media.item import Item

MAX_SECONDS = 30  # 750 tokens, the most that the model was trained on
MAX_CHANNELS = 8
RATES = range(1000, 384_001)
FORMATS = ("WAV", "WAVEX", "FLAC", "MP3", "OGG")  # of others, a missing end would go unnoticed

_FRAME, _HOP, _FFT = 320, 160, 512  # in samples
_MEL_FLOOR = 1e-3
_UNKNOWN_LENGTH = 2**63 - 1  # libsndfile's, for a file whose header gives none
_STREAMED_BYTES = 2**31 - 2**16  # a WAV file that went through a pipe claims at least so many
_MP3_HEADER = re.compile(rb"\0{4}(Xing|Info)\0{3}")  # without one, the length is a guess
_MP3_TAG_BYTES = 2048  # that may follow the last frame, beside an APE tag
_OGG_START = b"OggS\0\2"


def audio_item(source: Any, config: AudioConfig) -> Item:
    """`source` is a file's bytes, `(samples, rate)`, or samples at 16 kHz."""
    samples, rate = _decoded(source) if isinstance(source, bytes) else _given(source)
    if not np.isfinite(samples).all():
        raise PromptError("has samples that are NaN or infinite")
    wave = _resampled(samples.mean(axis=1), rate)
    if len(wave) <= _FRAME // 2:
        raise PromptError("is too short: it must last over 10 ms")
    if isinstance(config, SamplesConfig):
        return Item(config, _grouped(wave, config.samples), len(wave))
    frames = log_mel(wave)
    return Item(config, _grouped(frames.ravel(), FRAMES_PER_TOKEN * MEL_BINS), len(frames))


def log_mel(wave: Float32[np.ndarray, " samples"]) -> Float32[np.ndarray, "frames bins"]:
    """The first frame is centred on the first sample. The last ends before the last sample."""
    padded = np.pad(wave, (_FRAME // 2, 0))[:-1]
    frames = np.lib.stride_tricks.sliding_window_view(padded, _FRAME)[::_HOP]
    window = np.hanning(_FRAME + 1)[:-1].astype(np.float32)
    magnitudes = np.abs(np.fft.rfft(frames * window, _FFT))
    return np.log(magnitudes @ _mel_filters() + _MEL_FLOOR).astype(np.float32)


@cache
def _mel_filters() -> Float[np.ndarray, "frequencies bins"]:
    """Triangles that are evenly spaced on HTK's mel scale."""
    highest = np.log10(1 + SAMPLE_RATE / 2 / 700)
    corners = 700 * (np.logspace(0, highest, MEL_BINS + 2) - 1)
    hertz = np.linspace(0, SAMPLE_RATE / 2, _FFT // 2 + 1)[:, None]
    rising = (hertz - corners[:-2]) / np.diff(corners)[:-1]
    falling = (corners[2:] - hertz) / np.diff(corners)[1:]
    return np.maximum(np.minimum(rising, falling), 0)


def _grouped(values: Float32[np.ndarray, " n"], width: int) -> Float32[np.ndarray, "tokens width"]:
    return np.pad(values, (0, -len(values) % width)).reshape(-1, width)


def _resampled(wave: Float32[np.ndarray, " n"], rate: int) -> Float32[np.ndarray, " samples"]:
    if rate == SAMPLE_RATE or not len(wave):
        return wave
    from scipy.signal import resample_poly  # which takes a second to import

    common = math.gcd(rate, SAMPLE_RATE)
    return resample_poly(wave, SAMPLE_RATE // common, rate // common).astype(np.float32)


def _decoded(data: bytes) -> tuple[Float32[np.ndarray, "frames channels"], int]:
    import soundfile  # which loads libsndfile

    try:
        with soundfile.SoundFile(stream := io.BytesIO(data)) as file:
            rate, promised, form = file.samplerate, file.frames, file.format
            if form not in FORMATS:
                raise PromptError(f"is {form}, not WAV, FLAC, MP3 or Ogg")
            if form == "FLAC":  # soundfile seeks after a read, which fails if a pipe left no length
                file.seekable = lambda: False
            is_exact = promised != _UNKNOWN_LENGTH and (form != "MP3" or _MP3_HEADER.search(data))
            _check_size(promised if is_exact else 0, file.channels, rate)
            samples = file.read(MAX_SECONDS * rate + 1, "float32", always_2d=True)
            log, unread = file.extra_info, len(data) - stream.tell()
    except soundfile.SoundFileError as error:
        cause = getattr(error, "error_string", error)
        raise PromptError(f"is damaged, or is no WAV, FLAC, MP3 or Ogg file: {cause}") from error
    if (is_exact and len(samples) < promised) or _was_cut_short(log):
        raise PromptError("is damaged: its end is missing")
    _check_size(len(samples), samples.shape[1], rate)
    # libsndfile stops at a guessed length, and after the first of several files that were joined.
    if (form == "MP3" and unread > _MP3_TAG_BYTES + _ape_tag_bytes(data)) or (
        form == "OGG" and data.count(_OGG_START) > 1
    ):
        raise PromptError("goes on past the length that its start gives; encode it again")
    return samples, rate


def _ape_tag_bytes(data: bytes) -> int:
    """Such a tag ends an MP3 file, and may hold a picture. Its footer gives its size."""
    _, found, footer = data[-_MP3_TAG_BYTES:].rpartition(b"APETAGEX")
    return int.from_bytes(footer[4:8], "little") if found else 0


def _was_cut_short(log: str) -> bool:
    """libsndfile reads what is left of a WAV or Ogg file, and says so only in its log."""
    if claimed := re.search(r"^data : (\d+) \(should be", log, re.MULTILINE):
        return int(claimed[1]) < _STREAMED_BYTES
    return "lacks an end-of-stream bit" in log and "Junk after the last page" in log


def _given(source: Any) -> tuple[Float32[np.ndarray, "frames channels"], int]:
    is_pair = isinstance(source, tuple | list) and len(source) == 2
    values, rate = source if is_pair else (source, SAMPLE_RATE)
    try:
        samples = np.asarray(values)
    except ValueError:  # rows of different lengths
        samples = np.zeros(())
    is_audio = samples.ndim in (1, 2) and (samples.dtype.kind == "f" or samples.dtype == np.int16)
    if not (is_audio and isinstance(rate, int | float | np.integer) and rate % 1 == 0):
        raise PromptError(
            "must be a URL, a path, bytes or (samples, rate), with samples in floats or int16"
        )
    if samples.ndim == 1:
        samples = samples[:, None]
    elif len(samples) < samples.shape[1]:  # channels first, as librosa and torchaudio give them
        samples = samples.T
    _check_size(len(samples), samples.shape[1], rate := int(rate))
    return samples.astype(np.float32) / (2**15 if samples.dtype == np.int16 else 1), rate


def _check_size(frames: int, channels: int, rate: int) -> None:
    if rate not in RATES:
        raise PromptError(f"has {rate} samples a second; the limit is {RATES[0]} to {RATES[-1]}")
    if not 1 <= channels <= MAX_CHANNELS:
        raise PromptError(f"has {channels} channels; the limit is 1 to {MAX_CHANNELS}")
    if frames > MAX_SECONDS * rate:
        raise PromptError(f"lasts over the limit of {MAX_SECONDS} seconds; give it in parts")
