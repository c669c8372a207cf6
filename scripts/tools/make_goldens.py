"""Write tests/goldens with transformers, so that the tests need no torch.

    python scripts/tools/make_goldens.py [NAME ...]    # all, unless some are named

It needs torch, accelerate and transformers 5.17, and not this package.

Each small model gets a folder with its bfloat16 checkpoint and a golden.safetensors, computed in
float32 from those weights. For prompt i:

    prompt.i           [tokens]
    greedy.i           [12]                     stop ids don't stop it
    logprobs.i         [12, vocabulary]         at each greedy step
    prompt_logprobs.i  [tokens - 1]             log p(prompt[j] | prompt[:j]) for j >= 1
    hidden.i           [layers, tokens, hidden] each layer's output; for prompt 2 only

smollm2.json has the like for real text on trained weights. rope.json has the frequencies of each
kind of RoPE scaling.
"""

import copy
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

GOLDENS = Path(__file__).resolve().parents[2] / "tests" / "goldens"
PROMPT_LENGTHS = (1, 7, 45, 101)
PROMPT_WITH_HIDDEN = 2
STEPS = 12
MIN_MARGIN = 1e-2  # between the two best tokens, so that rounding can't change a greedy choice
MIN_DISTINCT = 7  # tokens among the steps: a model that repeats itself ignores its context

SLIDING, GLOBAL = "sliding_attention", "full_attention"
SMALL = {
    "vocab_size": 256,
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
GEMMA4 = {
    **SMALL,
    "model_type": "gemma4_text",
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 8,
    "global_head_dim": 32,
    "final_logit_softcapping": 30.0,
}
K_IS_V = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "num_hidden_layers": 3,
    "layer_types": [GLOBAL, SLIDING, GLOBAL],
    "sliding_window": 13,
}
# The models that share keys and values own several layers of each type, so a wrong donor shows.
MODELS: dict[str, dict[str, Any]] = {
    "gemma4-e2b-like": {
        **GEMMA4,
        "num_hidden_layers": 8,
        "num_kv_shared_layers": 3,
        "layer_types": [SLIDING, GLOBAL, SLIDING, SLIDING, GLOBAL, SLIDING, SLIDING, GLOBAL],
        "num_key_value_heads": 1,
        "use_double_wide_mlp": True,
        "sliding_window": 8,
    },
    "gemma4-e4b-like": {
        **GEMMA4,
        "num_hidden_layers": 8,
        "num_kv_shared_layers": 3,
        "layer_types": [SLIDING, GLOBAL] * 4,
        "sliding_window": 24,
    },
    "gemma4-unshared": {
        **GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, GLOBAL] * 2,
        "hidden_size_per_layer_input": 0,
        "sliding_window": 13,
    },
    # Experts beside the dense MLP, and one projection for K and V with its own head count.
    "gemma4-26b-like": {
        **GEMMA4,
        **K_IS_V,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 12,
    },
    # The maths of 31B too.
    "gemma4-12b-like": {**GEMMA4, **K_IS_V, "model_type": "gemma4_unified_text"},
    # Saved with MXFP4 experts, as published.
    "gpt-oss": {
        **SMALL,
        "model_type": "gpt_oss",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "layer_types": [SLIDING, GLOBAL, SLIDING],
        "sliding_window": 11,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1000.0,
            "factor": 8.0,
            "beta_fast": 4.0,
            "original_max_position_embeddings": 64,
            "truncate": False,
        },
    },
    "qwen3.5": {
        **SMALL,
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", GLOBAL] * 2,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 6,
        "linear_value_head_dim": 8,
        "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.25},
        "tie_word_embeddings": True,
    },
    "llama3": {
        **SMALL,
        "model_type": "llama",
        "num_hidden_layers": 2,
        "attention_bias": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 1000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "llama": {
        "model_type": "llama",
        "vocab_size": 256,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_theta": 50_000.0,
        "tie_word_embeddings": False,
    },
}

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
ROPES = (
    {"rope_type": "linear", "factor": 4.0},
    MODELS["llama3"]["rope_parameters"] | {"original_max_position_embeddings": 1024},
    YARN,
    YARN | {"truncate": False, "rope_theta": 150_000.0},
    YARN | {"beta_fast": 1000.0, "beta_slow": 0.01, "attention_factor": 0.9},
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_STEPS = 16
SMOLLM2_CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
SMOLLM2_TEXTS = (
    "The capital of France is",
    "The lighthouse on the northern cape was built in 1874, after three ships were lost on the "
    "reef in a single winter. Its first keeper, a retired sailor named Tomas Berg, climbed the "
    "112 steps every four hours to wind the clockwork that turned the lens. He kept a diary of "
    "the weather, the passing ships and the birds that struck the glass on foggy nights. Supplies "
    "came by boat once a month, if the sea allowed it, and in bad years the family lived on salt "
    "fish and potatoes until spring. When the lamp was converted to electricity in 1931, his "
    "granddaughter stayed on to look after the generator. Today the tower is a museum, and the "
    "thing that visitors most often ask to see is",
)


def seeded_weight(model_type: str, name: str, shape: torch.Size) -> torch.Tensor:
    """Values under which a skipped or misplaced step changes the output."""
    gemma = model_type.startswith("gemma4")
    if not gemma and name == "model.embed_tokens.weight":
        return torch.randn(shape)  # Gemma scales its embeddings up to this size itself
    if gemma and name.endswith(("q_norm.weight", "k_norm.weight")):
        low, high = 0.25, 0.5  # near 1, attention is so sharp that the model is chaotic
    elif name.endswith("layer_scalar"):
        low, high = 0.55, 0.85
    elif name == "model.norm.weight":
        # Large, for logits that the soft cap bends. Of both signs, or a tied head would find the
        # input token's embedding in the residual stream and repeat it.
        low, high = (-1.0, 1.0) if model_type == "qwen3_5_text" else (-7.0, 7.0)
    elif gemma and name.endswith("post_attention_layernorm.weight"):
        low, high = 0.2, 0.7  # any larger, and the context's average drowns the last token
    elif "norm" in name or name.endswith("scale"):
        low, high = 0.5, 1.7
    elif name.endswith("A_log"):
        low, high = -5.0, -1.0  # states that last from a few tokens to a whole prompt
    elif name.endswith("sinks"):
        low, high = 0.0, 3.0
    elif name.endswith("gate_up_proj_bias"):
        return 3 * torch.randn(shape)  # so that both clamps at 7 come into play
    elif name.endswith("bias"):
        low, high = -0.5, 0.5
    else:
        return torch.randn(shape) / shape[-1] ** 0.5
    centred = model_type == "qwen3_5_text" and "norm" in name and "linear_attn" not in name
    return torch.empty(shape).uniform_(low, high) - float(centred)  # Qwen adds 1 to these


def save_checkpoint(folder: Path, config: dict[str, Any], seed: int) -> None:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16)
    torch.manual_seed(seed)
    for name, tensor in model.state_dict().items():
        tensor.copy_(seeded_weight(config["model_type"], name, tensor.shape))
    model.save_pretrained(folder)
    if config["model_type"] == "gpt_oss":
        pack_experts(folder)


def pack_experts(folder: Path) -> None:
    """Put seeded MXFP4 experts in place of the saved ones. transformers unpacks them to load."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape, least = (experts, outputs, inputs // 32), 122 if "gate_up" in name else 118
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(least, least + 3, shape, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def load(source: str | Path) -> PreTrainedModel:
    options: dict[str, Any] = {"attn_implementation": "eager", "experts_implementation": "eager"}
    if hasattr(AutoConfig.from_pretrained(source), "quantization_config"):
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **options)
    for parameter in model.parameters():
        parameter.data = parameter.data.float()  # unpacked experts come in bfloat16
    return model


def run(model: PreTrainedModel, prompt: torch.Tensor, steps: int) -> dict[str, torch.Tensor]:
    """Decode greedily. Each step starts afresh, so the oracle owes nothing to a KV cache."""
    tokens = prompt
    for _ in range(steps):
        logprobs = model(tokens[None], use_cache=False).logits[0].log_softmax(-1)
        tokens = torch.cat([tokens, logprobs[-1:].argmax(-1)])
    return {
        "prompt": prompt.int(),
        "greedy": tokens[-steps:].int(),
        "logprobs": logprobs[-steps:].clone(),
        "prompt_logprobs": logprobs[:-steps].gather(1, prompt[1:, None])[:, 0],
    }


def layer_outputs(model: PreTrainedModel, prompt: torch.Tensor) -> torch.Tensor:
    """By hooks, since `output_hidden_states` gives the last layer's output after the final norm."""
    outputs = []
    hooks = [
        layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output[0]))
        for layer in model.model.layers
    ]
    model(prompt[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(outputs)


def margin(result: dict[str, torch.Tensor]) -> float:
    best, second = result["logprobs"].topk(2).values.T
    return (best - second).min().item()


def write_small_model(name: str) -> None:
    """Keep the first seed whose greedy output is both varied and beyond the reach of rounding."""
    folder = GOLDENS / name
    for seed in range(50):
        save_checkpoint(folder, MODELS[name], seed)
        model = load(folder)
        torch.manual_seed(seed)
        prompts = [torch.randint(model.config.vocab_size, (length,)) for length in PROMPT_LENGTHS]
        results = [run(model, prompt, STEPS) for prompt in prompts]
        distinct = min(len(result["greedy"].unique()) for result in results)
        if distinct >= MIN_DISTINCT and min(map(margin, results)) > MIN_MARGIN:
            break
    else:
        raise RuntimeError(f"no seed gives {name} a varied and clear greedy output")

    results[PROMPT_WITH_HIDDEN]["hidden"] = layer_outputs(model, prompts[PROMPT_WITH_HIDDEN])
    golden = {f"{key}.{i}": result[key] for i, result in enumerate(results) for key in result}
    save_file(golden, folder / "golden.safetensors")
    print(f"{name}: seed {seed}, least margin {min(map(margin, results)):.3f}")


def write_smollm2() -> None:
    model, tokenizer = load(SMOLLM2), AutoTokenizer.from_pretrained(SMOLLM2)
    chat = tokenizer.apply_chat_template(SMOLLM2_CHAT, add_generation_prompt=True, tokenize=False)
    prompts = [{"messages": SMOLLM2_CHAT, "text": chat}, *({"text": t} for t in SMOLLM2_TEXTS)]
    for prompt in prompts:
        ids = tokenizer(prompt["text"]).input_ids
        result = run(model, torch.tensor(ids), SMOLLM2_STEPS)
        top = result["logprobs"].topk(5)
        prompt.update(
            ids=ids,
            greedy=result["greedy"].tolist(),
            greedy_text=tokenizer.decode(result["greedy"]),
            logprobs=top.values[:, 0].tolist(),
            top_ids=top.indices.tolist(),
            top_logprobs=top.values.tolist(),
            prompt_logprobs=result["prompt_logprobs"].tolist(),
        )
        print(f"SmolLM2: {len(ids)} tokens, least margin {margin(result):.3f}")
    golden = {"model": SMOLLM2, "transformers": transformers.__version__, "prompts": prompts}
    (GOLDENS / "smollm2.json").write_text(json.dumps(golden) + "\n")


def write_rope() -> None:
    cases = []
    for rope in ROPES:
        config = {"model_type": "llama", "head_dim": 32, "rope_parameters": rope}
        ours = LlamaRotaryEmbedding(AutoConfig.for_model(**copy.deepcopy(config)))
        cases.append([config, ours.inv_freq.tolist(), ours.attention_scaling])
    (GOLDENS / "rope.json").write_text(json.dumps(cases) + "\n")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        others = {"rope": write_rope, "smollm2": write_smollm2}
        for name in sys.argv[1:] or [*MODELS, *others]:
            others.get(name, partial(write_small_model, name))()
