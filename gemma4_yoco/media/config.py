"""A model's towers, and the tokens that stand for their outputs in a prompt."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

type Modality = Literal["image", "audio", "video"]

IMAGE_BUDGETS = (70, 140, 280, 560, 1120)  # the most soft tokens of an image, as it was trained
SAMPLE_RATE = 16_000
MEL_BINS = 128
FRAMES_PER_TOKEN = 4  # of the mel spectrogram


@dataclass(frozen=True)
class ViTConfig:
    """A transformer over small patches, of which each square of `pool` by `pool` gives a token."""

    text_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    head_dim: int
    patch_size: int
    pool: int
    positions: int  # of patches, along each side
    rope_theta: float
    norm_eps: float
    clipped: bool
    standardized: bool

    @property
    def block_size(self) -> int:
        """The side of the square of pixels that gives one token."""
        return self.patch_size * self.pool

    @property
    def max_blocks(self) -> int:
        return self.positions // self.pool


@dataclass(frozen=True)
class PixelsConfig:
    """12B has no vision tower. It projects each block of pixels."""

    text_size: int
    hidden_size: int
    block_size: int
    max_blocks: int  # along each side
    norm_eps: float


@dataclass(frozen=True)
class ConformerConfig:
    text_size: int
    hidden_size: int
    output_size: int
    layers: int
    heads: int
    channels: int  # after the second convolution over the spectrogram
    conv_taps: int
    window: int  # keys that a query sees, its own included
    logit_cap: float
    residual_weight: float
    norm_eps: float
    clipped: bool


@dataclass(frozen=True)
class SamplesConfig:
    """12B has no audio tower. It projects each run of samples."""

    text_size: int
    samples: int  # for each token
    norm_eps: float


type VisionConfig = ViTConfig | PixelsConfig
type AudioConfig = ConformerConfig | SamplesConfig
type TowerConfig = VisionConfig | AudioConfig


class Markers(NamedTuple):
    """The ids of an item in a prompt: `begin`, `soft` for each of its soft tokens, and `end`."""

    begin: int
    soft: int
    end: int


@dataclass(frozen=True)
class MediaConfig:
    vision: VisionConfig | None
    audio: AudioConfig | None
    markers: Mapping[Modality, Markers]  # of the modalities that it takes
    pad_id: int  # with which a soft token's per-layer input is looked up
    two_way: bool  # whether an image's tokens see its later ones, on sliding layers
    image_budget: int
    frame_budget: int
