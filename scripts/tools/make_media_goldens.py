"""Write tests/goldens/media with transformers, so that the tests need no torch.

    python scripts/tools/make_media_goldens.py

It needs torch, torchvision and transformers 5.17, and not this package. Each kind of Gemma 4 gets a
small seeded checkpoint, with a tokenizer of single bytes, and a golden.safetensors that is computed
in float32 from the conversations of tests/gemma4_yoco/media/samples.py. For each case:

    prompt.CASE           [tokens]      from transformers' processor
    greedy.CASE           [steps]
    logprobs.CASE         [steps]       of those
    prompt_logprobs.CASE  [tokens - 1]
"""

import json
import shutil
import sys
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import transformers
from make_goldens import GEMMA4, GLOBAL, GOLDENS, K_IS_V, MIN_MARGIN, SLIDING, seeded_weight
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForMultimodalLM, PreTrainedTokenizerFast

sys.path.insert(0, str(GOLDENS.parents[1]))
from tests.gemma4_yoco.media.samples import CASES

STEPS = 4
PATCH, BUDGET = 4, 70
TOKENS = {
    "pad_token": "<pad>",
    "eos_token": "<eos>",
    "bos_token": "<bos>",
    "boi_token": "<|image>",
    "image_token": "<|image|>",
    "eoi_token": "<image|>",
    "boa_token": "<|audio>",
    "audio_token": "<|audio|>",
    "eoa_token": "<audio|>",
    "video_token": "<|video|>",
}
IDS = {f"{name}_id": i for i, name in enumerate(TOKENS) if i > 2}
IDS["eoa_token_index"] = IDS.pop("eoa_token_id")
PLACEHOLDERS = [IDS[f"{name}_token_id"] for name in ("image", "audio", "video")]
TEMPLATE = (
    "<bos>{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<|' ~ p.type ~ '|>' }}{% endfor %}"
    "{% endif %};{% endfor %}{% if add_generation_prompt %}model:{% endif %}"
)

TEXT = GEMMA4 | {"vocab_size": 128, "vocab_size_per_layer_input": 128, "sliding_window": 24}
TEXT |= {"max_position_embeddings": 2048}
TWO_WAY = TEXT | K_IS_V | {"layer_types": [SLIDING, SLIDING, GLOBAL], "sliding_window": 24}
TWO_WAY |= {"use_bidirectional_attention": "vision"}
VIT = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "patch_size": PATCH,
    "position_embedding_size": 210,
}
MODELS: dict[str, dict[str, Any]] = {
    "e4b-like": {
        "model_type": "gemma4",
        "text_config": TEXT
        | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": [SLIDING, GLOBAL] * 2},
        "vision_config": VIT | {"use_clipped_linears": True},
        "audio_config": {
            "hidden_size": 16,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "subsampling_conv_channels": [128, 4],
            "output_proj_dims": 24,
            "attention_logit_cap": 3.0,
        },
    },
    "31b-like": {
        "model_type": "gemma4",
        "text_config": TWO_WAY,
        "vision_config": VIT | {"standardize": True},
    },
    "12b-like": {
        "model_type": "gemma4_unified",
        "text_config": TWO_WAY | {"model_type": "gemma4_unified_text"},
        "vision_config": {
            "patch_size": PATCH,
            "mm_embed_dim": 24,
            "output_proj_dims": 24,
            "mm_posemb_size": 70,
        },
        "audio_config": {},
    },
}


def tower_weight(name: str, shape: torch.Size) -> torch.Tensor:
    """The bounds are near enough to clip a few values in every matmul."""
    if name.endswith(("_min", "_max")):
        return torch.empty(shape).uniform_(1.5, 2.5) * (1 if name.endswith("max") else -1)
    if name.endswith("conv.weight"):
        return torch.randn(shape) / shape[1:].numel() ** 0.5
    if name.endswith("std_bias"):
        return 3 * torch.randn(shape)
    return seeded_weight("gemma4", name.replace("_ln", "_norm").replace("norm.bias", "bias"), shape)


def make_processor(unified: bool) -> Any:
    pieces = [*TOKENS.values(), *map(chr, range(len(TOKENS), 128))]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    usual, own = dict(list(TOKENS.items())[:3]), dict(list(TOKENS.items())[3:])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=own, **usual)
    family, sizes = "Gemma4Unified" if unified else "Gemma4", {"patch_size": PATCH}
    images = getattr(transformers, f"{family}ImageProcessor{'' if unified else 'Pil'}")
    return getattr(transformers, f"{family}Processor")(
        getattr(transformers, f"{family}AudioFeatureExtractor")(),
        images(max_soft_tokens=BUDGET, **sizes),
        tokenizer,
        getattr(transformers, f"{family}VideoProcessor")(**sizes),
        chat_template=TEMPLATE,
    )


def inputs_of(processor: Any, content: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Where a processor would resize with torchvision, it is given Pillow's result."""
    resizer = transformers.Gemma4ImageProcessorPil(patch_size=PATCH, max_soft_tokens=BUDGET)

    def resized(image: Any) -> Any:
        return resizer.aspect_ratio_preserving_resize(
            resizer.process_image(image), PATCH, 9 * BUDGET, 3, resizer.resample
        )

    def each(kind: str) -> list[Any]:
        return [part for part in content if part["type"] == kind]

    images = [part["image"] for part in each("image")]
    if unified := "Unified" in type(processor).__name__:
        images = list(map(resized, images))
    media = {"images": images, "audio": [part["audio"] for part in each("audio")]}
    for part in each("video"):
        count = len(part["video"])
        metadata = {"total_num_frames": count, "fps": part["fps"], "frames_indices": range(count)}
        media |= {"videos": [list(map(resized, part["video"]))], "video_metadata": [metadata]}
    messages = [
        {"role": "user", "content": [p if "text" in p else {"type": p["type"]} for p in content]}
    ]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    given = {name: value for name, value in media.items() if value}
    options = {
        "images_kwargs": {"do_resize": not unified},
        "videos_kwargs": {"do_resize": False, "do_sample_frames": False, "return_metadata": True},
    }
    if metadata := given.pop("video_metadata", None):
        options["videos_kwargs"]["video_metadata"] = metadata
    inputs = processor(text=[text], **given, **options, return_tensors="pt")
    return {name: x for name, x in inputs.items() if name != "attention_mask"}


def run(model: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Decodes greedily, each step afresh. Gives nothing if a choice is close, or a placeholder.

    The masks are those of `generate`. 12B's `forward` alone would make its global layers two-way.
    """
    tokens, types = inputs.pop("input_ids"), inputs.pop("mm_token_type_ids")
    prompt = tokens[0]
    for _ in range(STEPS):
        types = torch.nn.functional.pad(types, (0, tokens.shape[1] - types.shape[1]))
        embeddings = torch.zeros(*tokens.shape, 1)
        masks = model.create_masks_for_generate(model.config, embeddings, None, None, None, types)
        output = model(input_ids=tokens, attention_mask=masks, use_cache=False, **inputs)
        logprobs = output.logits[0].log_softmax(-1)
        (best, second), (token, _) = logprobs[-1].topk(2)
        if best - second < MIN_MARGIN or int(token) in PLACEHOLDERS:
            return {}
        tokens = torch.cat([tokens, token[None, None]], dim=1)
    return {
        "prompt": prompt.short(),
        "greedy": tokens[0, -STEPS:].short(),
        "logprobs": logprobs[-STEPS:].amax(-1),
        "prompt_logprobs": logprobs[:-STEPS].gather(1, prompt[1:, None])[:, 0],
    }


def write(name: str, folder: Path) -> None:
    config = AutoConfig.for_model(**json.loads(json.dumps(MODELS[name])), **IDS)
    processor = make_processor(config.model_type == "gemma4_unified")
    inputs = {
        case: inputs_of(processor, content)
        for case, content in CASES.items()
        if config.audio_config or all(part["type"] != "audio" for part in content)
    }
    for seed in range(100):
        model = AutoModelForMultimodalLM.from_config(config, dtype=torch.bfloat16)
        torch.manual_seed(seed)
        for key, tensor in model.state_dict().items():
            if "language_model" in key:
                tensor.copy_(
                    seeded_weight("gemma4", key.replace("language_model.", ""), tensor.shape)
                )
            elif key != "lm_head.weight":
                tensor.copy_(tower_weight(key, tensor.shape))
        shutil.rmtree(folder, ignore_errors=True)
        model.save_pretrained(folder)
        model = AutoModelForMultimodalLM.from_pretrained(folder, dtype=torch.float32)
        runs = ((case, run(model, dict(inputs[case]))) for case in inputs)
        if len(results := dict(takewhile(lambda each: each[1], runs))) == len(inputs):
            break
    else:
        raise RuntimeError(f"no seed gives {name} a clear greedy output")
    processor.save_pretrained(folder)
    golden = {f"{key}.{case}": x for case, own in results.items() for key, x in own.items()}
    save_file(golden, folder / "golden.safetensors")
    print(f"{name}: seed {seed}")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        for name in sys.argv[1:] or MODELS:
            write(name, GOLDENS / "media" / name)
