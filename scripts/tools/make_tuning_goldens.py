"""Records torch's gradients, and LoRA adapters as PEFT writes and runs them.

Needs torch, transformers and peft, and no JAX. The base models are those of make_goldens.py.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

GOLDENS = Path(__file__).resolve().parents[2] / "tests" / "goldens"
TUNING = GOLDENS / "tuning"
WIDTH, LENGTHS = 45, (45, 38)
STARTS = {"gemma4-e4b-like": (1, 33), "gemma4-26b-like": (33,)}
WHOLE = ("layers.3.self_attn.k_proj.weight", "layers.4.self_attn.v_proj.weight")  # of E4B's donors
STEPS = 6
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "all-linear": (
        "gemma4-e4b-like",
        {
            "target_modules": "all-linear",
            "r": 2,
            "lora_alpha": 4,
            "rank_pattern": {"k_proj": 3, r"layers\.2\.mlp\.up_proj": 5},
            "alpha_pattern": {"down_proj": 7, r"^model\.layers\.6\.self_attn\.q_proj": 1},
        },
    ),
    "rslora": (
        "gemma4-e4b-like",
        {"target_modules": ["q_proj", "v_proj"], "r": 4, "lora_alpha": 3, "use_rslora": True},
    ),
    "multimodal": ("gemma4-e2b-like", {"target_modules": "all-linear", "r": 1, "lora_alpha": 2}),
    "experts": (
        "gemma4-26b-like",
        {"target_modules": ["k_proj", "router.proj", "up_proj"], "r": 2, "lora_alpha": 2},
    ),
    "qwen": ("qwen3.5", {"target_modules": "all-linear", "r": 2, "lora_alpha": 2}),
}


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        GOLDENS / name, dtype=torch.float32, attn_implementation="eager"
    )


def logprobs(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    logits = model(input_ids=tokens[None]).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def write_gradients(name: str, starts: tuple[int, ...]) -> None:
    """Of the summed log-probabilities. To stay small, most are recorded times a fixed vector."""
    model = load(name)
    tokens = torch.randint(3, 256, (2, WIDTH), generator=torch.Generator().manual_seed(0))
    golden = {"tokens": tokens.int(), "lengths": torch.tensor(LENGTHS).int()}
    for start in starts:
        model.zero_grad()
        rows = [
            logprobs(model, row[:n])[start - 1 :] for row, n in zip(tokens, LENGTHS, strict=True)
        ]
        torch.cat(rows).sum().backward()
        golden[f"{start}/logprobs"] = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        for key, weight in model.named_parameters():
            key, gradient = key.removeprefix("model."), weight.grad
            if gradient.ndim > 1 and key not in WHOLE:
                gradient = gradient @ torch.arange(gradient.shape[-1]).cos()
            golden[f"{start}/{key}"] = gradient
    tensors = {key: tensor.detach().contiguous() for key, tensor in golden.items()}
    save_file(tensors, TUNING / f"gradients-{name}.safetensors")


def write_adapter(name: str, base: str, settings: dict[str, Any]) -> None:
    folder = TUNING / name
    torch.manual_seed(0)
    model = get_peft_model(load(base), LoraConfig(task_type="CAUSAL_LM", **settings))
    for key, weight in model.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(weight, std=0.1)
    model.to(torch.bfloat16).save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    config = json.loads((folder / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = base  # in place of this machine's path
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=1) + "\n")

    model = PeftModel.from_pretrained(load(base), folder).eval()
    tokens = load_file(GOLDENS / base / "golden.safetensors")["prompt.2"].long()
    with torch.no_grad():
        for _ in range(STEPS):
            tokens = torch.cat([tokens, model(input_ids=tokens[None]).logits[0, -1:].argmax(-1)])
        golden = {"tokens": tokens.int(), "logprobs": logprobs(model, tokens)}
    save_file(golden, folder / "golden.safetensors")


if __name__ == "__main__":
    shutil.rmtree(TUNING, ignore_errors=True)
    TUNING.mkdir()
    for name, starts in STARTS.items():
        write_gradients(name, starts)
    for name, (base, settings) in ADAPTERS.items():
        write_adapter(name, base, settings)
