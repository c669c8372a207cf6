"""Gemma 4's towers, from config.json and processor_config.json."""

from typing import Any

from gemma4_yoco.checkpoint.fields import Fields
from gemma4_yoco.media.config import (
    IMAGE_BUDGETS,
    MEL_BINS,
    SAMPLE_RATE,
    ConformerConfig,
    Markers,
    MediaConfig,
    Modality,
    PixelsConfig,
    SamplesConfig,
    VisionConfig,
    ViTConfig,
)

# transformers' defaults.
_TOKENS = {
    "boi_token_id": 255_999,
    "image_token_id": 258_880,
    "video_token_id": 258_884,
    "eoi_token_id": 258_882,
    "boa_token_id": 256_000,
    "audio_token_id": 258_881,
    "eoa_token_index": 258_883,
}
_PATCHES = {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}
_VIT = _PATCHES | {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "position_embedding_size": 10_240,
}
_PIXELS = _PATCHES | {"mm_embed_dim": 3840, "mm_posemb_size": 1120}
_CONFORMER = {
    "hidden_size": 1024,
    "output_proj_dims": 1536,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "subsampling_conv_channels": [MEL_BINS, 32],
    "conv_kernel_size": 5,
    "attention_chunk_size": 12,
    "attention_context_left": 13,
    "attention_logit_cap": 50.0,
    "residual_weight": 0.5,
    "rms_norm_eps": 1e-6,
    "use_clipped_linears": True,
}

# The only preprocessing that is implemented.
_IMAGES: dict[str, Any] = {
    "do_resize": True,
    "resample": 3,  # bicubic
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "image_mean": [0, 0, 0],
    "image_std": [1, 1, 1],
}
_MELS: dict[str, Any] = {
    "feature_size": MEL_BINS,
    "frame_length": 320,
    "hop_length": 160,
    "fft_overdrive": False,
    "min_frequency": 0,
    "max_frequency": SAMPLE_RATE / 2,
    "mel_floor": 1e-3,
    "preemphasis": 0,
    "dither": 0,
    "input_scale_factor": 1,
    "per_bin_mean": None,
    "per_bin_stddev": None,
}

_MARKERS: dict[Modality, tuple[str, str, str]] = {
    "image": ("boi_token_id", "image_token_id", "eoi_token_id"),
    "video": ("boi_token_id", "video_token_id", "eoi_token_id"),
    "audio": ("boa_token_id", "audio_token_id", "eoa_token_index"),
}


def parse_media(config: Fields, text: Fields, processor: Fields) -> MediaConfig | None:
    """`text` is the text model's part of `config`, with its defaults. None if it has no tower."""
    unified = config.get("model_type") == "gemma4_unified"
    sees, hears = config.has("vision_config"), config.has("audio_config")
    if not ((unified or config.get("model_type") == "gemma4") and (sees or hears)):
        return None
    size, last = text.integer("hidden_size"), text.integer("vocab_size") - 1
    vision = (_pixels if unified else _vit)(config.section("vision_config"), size) if sees else None
    audio = None
    if hears:
        features = processor.section("feature_extractor")
        for key, value in ({"sampling_rate": SAMPLE_RATE} | ({} if unified else _MELS)).items():
            features.require(key, value)
        audio = (_samples if unified else _conformer)(config.section("audio_config"), size)

    tokens = config.with_fallbacks(**_TOKENS)
    markers = {
        modality: Markers(*(tokens.integer(key, 0, last) for key in keys))
        for modality, keys in _MARKERS.items()
        if (hears if modality == "audio" else sees)
    }
    text = text.with_defaults({"use_bidirectional_attention": "vision" if unified else None})
    return MediaConfig(
        vision,
        audio,
        markers,
        pad_id=text.with_fallbacks(pad_token_id=0).integer("pad_token_id", 0, last),
        two_way=text.get("use_bidirectional_attention") == "vision",
        image_budget=_budget(processor.section("image_processor"), vision, 280),
        frame_budget=_budget(processor.section("video_processor"), None, 70),
    )


def _budget(fields: Fields, vision: VisionConfig | None, default: int) -> int:
    for key, value in _IMAGES.items():
        fields.require(key, value)
    if isinstance(vision, ViTConfig):
        fields.require("patch_size", vision.patch_size)
        fields.require("pooling_kernel_size", vision.pool)
    fields.require("max_soft_tokens", *IMAGE_BUDGETS)
    return int(fields.get("max_soft_tokens") or default)


def _vit(fields: Fields, text_size: int) -> ViTConfig:
    fields = fields.with_defaults(_VIT)
    fields.require("hidden_activation", "gelu_pytorch_tanh")
    fields.require("attention_bias", False)
    fields.require("num_key_value_heads", fields.integer("num_attention_heads"))
    rope = fields.section("rope_parameters").with_fallbacks(rope_theta=100.0)
    rope.require("rope_type", "default", "axial")
    if fields.integer("head_dim") % 4:
        fields.refuse("head_dim", "must be a multiple of 4")
    return ViTConfig(
        text_size,
        hidden_size=fields.integer("hidden_size"),
        mlp_size=fields.integer("intermediate_size"),
        layers=fields.integer("num_hidden_layers", most=1024),
        heads=fields.integer("num_attention_heads"),
        head_dim=fields.integer("head_dim"),
        patch_size=fields.integer("patch_size"),
        pool=fields.integer("pooling_kernel_size"),
        positions=fields.integer("position_embedding_size"),
        rope_theta=rope.number("rope_theta"),
        norm_eps=fields.number("rms_norm_eps"),
        clipped=fields.flag("use_clipped_linears"),
        standardized=fields.flag("standardize"),
    )


def _pixels(fields: Fields, text_size: int) -> PixelsConfig:
    fields = fields.with_defaults(_PIXELS)
    fields.require("output_proj_dims", fields.integer("mm_embed_dim"))
    return PixelsConfig(
        text_size,
        hidden_size=fields.integer("mm_embed_dim"),
        block_size=fields.integer("patch_size") * fields.integer("pooling_kernel_size"),
        max_blocks=fields.integer("mm_posemb_size"),
        norm_eps=fields.number("rms_norm_eps"),
    )


def _conformer(fields: Fields, text_size: int) -> ConformerConfig:
    fields = fields.with_defaults(_CONFORMER)
    fields.require("hidden_act", "silu")
    fields.require("attention_context_right", 0)
    fields.require("attention_context_left", fields.integer("attention_chunk_size") + 1)
    fields.require("gradient_clipping", 1e10)  # which no activation reaches
    match fields.get("subsampling_conv_channels"):
        case [first, int(channels)] if first == MEL_BINS and channels > 0:
            pass
        case _:
            fields.refuse("subsampling_conv_channels", f"must be {MEL_BINS} and another count")
    return ConformerConfig(
        text_size,
        hidden_size=fields.integer("hidden_size"),
        output_size=fields.integer("output_proj_dims"),
        layers=fields.integer("num_hidden_layers", most=1024),
        heads=fields.integer("num_attention_heads"),
        channels=channels,
        conv_taps=fields.integer("conv_kernel_size"),
        window=fields.integer("attention_chunk_size"),
        logit_cap=fields.number("attention_logit_cap"),
        residual_weight=fields.number("residual_weight"),
        norm_eps=fields.number("rms_norm_eps"),
        clipped=fields.flag("use_clipped_linears"),
    )


def _samples(fields: Fields, text_size: int) -> SamplesConfig:
    fields = fields.with_defaults({"audio_embed_dim": 640, "rms_norm_eps": 1e-6})
    fields.require("audio_embed_dim", 640)
    return SamplesConfig(
        text_size, fields.integer("audio_embed_dim"), fields.number("rms_norm_eps")
    )
