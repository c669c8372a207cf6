"""Train a small Gemma 4 and its assistant on the source of Python's standard library.

    python scripts/tools/train_small_gemma.py --output FOLDER

It takes about two minutes on an H100, and writes small-gemma4/ and small-gemma4-assistant/. The
first also holds held_out.txt, from files that neither model was trained on, and golden.json, which
is what transformers computes in float32 from the saved bfloat16 weights.
"""

import argparse
import json
import math
import platform
import sysconfig
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout
from transformers import Gemma4AssistantConfig, Gemma4TextConfig, PreTrainedModel
from transformers import Gemma4AssistantForCausalLM as Assistant
from transformers import Gemma4ForCausalLM as Target

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SPECIAL = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
EOS, BOS = 1, 2
VOCABULARY, LENGTH, WINDOW = 2048, 512, 128
UNROLLED, DRAFTS, NEW_TOKENS = 3, 4, 48
SLIDING, GLOBAL = "sliding_attention", "full_attention"
LEFT_OUT = (
    *("test", "idle_test", "site", "dist-packages", "config-", "_sysconfig", "__phello__"),
    *("encodings", "pydoc_data", "entities.py", "locale.py", "stringprep.py", "_casefix.py"),
)
PROMPTS = (
    "def read_lines(path):\n",
    "class Stack:\n    def __init__(self",
    "import os\nimport sys\n\n\ndef main(",
    "    try:\n        value = int(text)\n    except",
)
TARGET = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 5,
    "num_kv_shared_layers": 2,
    "layer_types": [SLIDING, SLIDING, GLOBAL, SLIDING, GLOBAL],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": WINDOW,
    "max_position_embeddings": 4096,
    "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 30.0,
}
ASSISTANT = TARGET | {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, GLOBAL],
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "final_logit_softcapping": None,
}


def read_sources() -> tuple[list[str], list[str]]:
    """The files to train on, and the one in twenty that are held out."""
    root, training, held_out = Path(sysconfig.get_path("stdlib")), [], []
    for path in sorted(root.rglob("*.py")):
        name = path.relative_to(root)
        if not any(part.startswith(LEFT_OUT) for part in name.parts):
            side = training if zlib.crc32(name.as_posix().encode()) % 20 else held_out
            side.append(path.read_text(encoding="utf-8", errors="ignore"))
    return training, held_out


def excerpts(sources: list[str], count: int = 10, size: int = 3200) -> str:
    """Whole lines from the middle of each of several files."""
    middles = [text[len(text) // 2 :][:size] for text in sources if len(text) > 2 * size]
    return "".join(text[text.find("\n") + 1 : text.rfind("\n") + 1] for text in middles[:count])


def train_tokenizer(sources: list[str]) -> Tokenizer:
    """Byte-level BPE. A newline is a token of its own, so that a prompt may end with one."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("\n", "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=list(SPECIAL.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sources, trainer)
    return tokenizer


def token_stream(tokenizer: Tokenizer, sources: list[str]) -> Tensor:
    documents = ([BOS, *each.ids, EOS] for each in tokenizer.encode_batch(sources))
    return torch.tensor([token for document in documents for token in document], device=DEVICE)


def windows_at(stream: Tensor, starts: Tensor) -> Tensor:
    return nn.functional.pad(stream.unfold(0, LENGTH - 1, 1)[starts], (1, 0), value=BOS)


def initialised(model: PreTrainedModel, dropped: float) -> PreTrainedModel:
    """Attention's scale is 1, so Q and K's norms start small. So do the residual branches."""

    def drop(module: nn.Module, _: Any, output: Tensor) -> Tensor:
        return dropout(output, dropped, module.training)

    for index, layer in enumerate(model.model.layers):
        layer.layer_scalar.fill_((0.875, 1.125, 0.75)[index % 3])
        for name, module in layer.named_modules():
            if name.startswith("post_") or name.endswith(("q_norm", "k_norm")):
                nn.init.constant_(module.weight, 0.25)
            if name.startswith("post_"):
                module.register_forward_hook(drop)
    # Fused attention kernels have uneven support for heads of 512.
    model.set_attn_implementation("eager")
    return model.to(DEVICE)


def optimisers_of(model: nn.Module, decay: float) -> list[torch.optim.Optimizer]:
    named = dict(model.named_parameters())
    tables = [named.pop(name) for name in list(named) if "embed_tokens" in name]
    matrices, norms = ([each for each in named.values() if each.ndim == n] for n in (2, 1))
    groups = [{"params": tables, "lr": 6e-3}, {"params": norms, "lr": 2e-3, "weight_decay": 0.0}]
    return [
        torch.optim.Muon(matrices, lr=4e-3, weight_decay=decay, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=decay / 2, fused=True),
    ]


def train(
    model: nn.Module,
    loss_of: Callable[[Tensor], Tensor],
    streams: list[Tensor],
    options: argparse.Namespace,
    seconds: float,
    decay: float,
) -> dict[str, Any]:
    """Trains until time or epochs run out, and keeps the weights of the least held-out loss."""
    (training, held_out), batch = streams, options.batch
    spread = torch.linspace(0, len(held_out) - LENGTH, 2 * batch, device=DEVICE).long()
    loss_of = torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")(loss_of)
    optimisers = optimisers_of(model, decay)
    peaks = [(group, group["lr"]) for each in optimisers for group in each.param_groups]
    most_steps = options.epochs * len(training) / (batch * LENGTH)
    steps, checks, progress, best, weights = 0, 0, 0.0, {"held_out_loss": math.inf}, {}
    model.train()
    while progress < 1:
        for group, peak in peaks:
            group["lr"] = peak * min(progress / 0.04, 1, (1 - progress) / 0.8)
        starts = torch.randint(len(training) - LENGTH, (batch,), device=DEVICE)
        loss = loss_of(windows_at(training, starts))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        if (steps := steps + 1) == 1:  # the first step loads kernels, and is not timed
            began = time.monotonic()
        progress = max((time.monotonic() - began) / seconds, steps / most_steps)
        if int(progress * options.checks) > checks or progress >= 1:
            checks = int(progress * options.checks)
            model.eval()
            with torch.no_grad():
                held = sum(loss_of(windows_at(held_out, s)).item() for s in spread.chunk(2)) / 2
            model.train()
            print(f"{progress:4.0%} step {steps}: {loss.item():.3f}, held out {held:.3f}")
            if held < best["held_out_loss"]:
                best = {"held_out_loss": held, "steps": steps, "tokens": steps * batch * LENGTH}
                weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.load_state_dict(weights)
    return best


def target_loss(target: Target, ids: Tensor) -> Tensor:
    return target(ids, labels=ids, use_cache=False).loss


def read(target: Target, ids: Tensor) -> Any:
    """Logits, the shared KV and, last of `hidden_states`, the normed final state."""
    return target(ids, use_cache=False, output_hidden_states=True, return_shared_kv_states=True)


def parallel_drafts(
    target: Target, assistant: Assistant, ids: Tensor, seen: Any
) -> Iterator[Tensor]:
    """For each draft in turn, its logits from every position, given the true tokens before it.

    Row i drafts as if the target had read up to token i and chosen token i + 1. For all its drafts
    it is at position i + 1, and sees keys up to i: in sliding layers, a window and one more.
    """
    index = torch.arange(ids.shape[1], device=ids.device)
    age = (index[:, None] - index)[None, None]
    visible = {GLOBAL: age >= 0, SLIDING: (age >= 0) & (age <= WINDOW)}
    masks = {kind: torch.where(each, 0.0, -torch.inf) for kind, each in visible.items()}
    state = seen.hidden_states[-1]
    for ahead in range(1, UNROLLED + 1):
        joined = torch.cat([target.get_input_embeddings()(ids.roll(-ahead, 1)), state], -1)
        hidden = assistant.model(
            inputs_embeds=assistant.pre_projection(joined).float(),
            attention_mask=masks,
            position_ids=index[None] + 1,
            shared_kv_states=seen.shared_kv_states,
            use_cache=False,
        ).last_hidden_state
        state = assistant.post_projection(hidden)
        yield assistant.lm_head(hidden[:, :-ahead])


def assistant_loss(target: Target, assistant: Assistant, ids: Tensor) -> Tensor:
    """Against the target's distribution, sharpened because drafts are chosen greedily."""
    seen = read(target, ids)
    wanted = (2 * seen.logits.float()).softmax(-1)
    losses = [
        cross_entropy(logits.float().flatten(0, 1), wanted[:, ahead:].flatten(0, 1))
        for ahead, logits in enumerate(parallel_drafts(target, assistant, ids, seen), 1)
    ]
    return torch.stack(losses).mean()


def saved(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """Saves a model in bfloat16, and returns those weights frozen in float32."""
    model.to(torch.bfloat16).save_pretrained(folder)
    loaded = type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return loaded.to(DEVICE).requires_grad_(False)


def continuation(target: Target, assistant: Assistant, prompt: list[int]) -> dict[str, Any]:
    """Greedy tokens, which <eos> does not end, and the rounds of drafting that they take."""
    ids, end = torch.tensor([prompt], device=DEVICE), len(prompt) + NEW_TOKENS
    while ids.shape[1] < end:
        ids = torch.cat([ids, target(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    newest, rounds, accepted = len(prompt), 0, 0
    while newest < end - 1:
        seen, position = read(target, ids[:, :newest]), torch.tensor([[newest]], device=DEVICE)
        state = seen.hidden_states[-1][:, -1:]
        for _ in range(min(DRAFTS, end - 2 - newest)):
            embedded = target.get_input_embeddings()(ids[:, newest, None])
            step = assistant(
                inputs_embeds=torch.cat([embedded, state], -1),
                position_ids=position,
                shared_kv_states=seen.shared_kv_states,
            )
            if step.logits.argmax() != ids[0, newest + 1]:
                break
            state, newest, accepted = step.last_hidden_state, newest + 1, accepted + 1
        newest, rounds = newest + 1, rounds + 1
    return {"ids": ids[0, len(prompt) : end].tolist(), "rounds": rounds, "accepted": accepted}


def golden(target: Target, assistant: Assistant, tokenizer: Tokenizer, text: str) -> dict[str, Any]:
    stream = torch.tensor(tokenizer.encode(text).ids, device=DEVICE)
    windows = windows_at(stream, torch.arange(0, len(stream) - LENGTH, LENGTH - 1)[:16])
    runs = []
    for prompt in PROMPTS:
        ids = [BOS, *tokenizer.encode(prompt).ids]
        run = continuation(target, assistant, ids)
        runs.append(
            {"prompt": prompt, "prompt_ids": ids, "text": tokenizer.decode(run["ids"])} | run
        )
    return {
        "perplexity": target_loss(target, windows).exp().item(),
        "draft_tokens": DRAFTS,
        "accepted_length": 1 + sum(r["accepted"] for r in runs) / sum(r["rounds"] for r in runs),
        "continuations": runs,
        "windows": windows.tolist(),
    }


def main(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")
    folder = options.output / "small-gemma4"
    folder.mkdir(parents=True, exist_ok=True)
    training, held_out = read_sources()
    sources, text = (training[: options.files], held_out), excerpts(held_out)
    tokenizer = train_tokenizer(sources[0])
    streams = [token_stream(tokenizer, each) for each in sources]
    print(f"{len(streams[0]):,} tokens to train on and {len(streams[1]):,} held out, on {DEVICE}")
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **SPECIAL}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    (folder / "held_out.txt").write_text(text, encoding="utf-8")

    target = initialised(Target(Gemma4TextConfig(**TARGET)), dropped=0.1)
    loss_of = partial(target_loss, target)
    trained = {"target": train(target, loss_of, streams, options, options.target_seconds, 0.5)}
    target = saved(target, folder)

    config = Gemma4AssistantConfig(
        text_config=dict(ASSISTANT), backbone_hidden_size=TARGET["hidden_size"]
    )
    assistant = initialised(Assistant(config), dropped=0.0)
    loss_of = partial(assistant_loss, target, assistant)
    trained["assistant"] = train(assistant, loss_of, streams, options, options.draft_seconds, 0.1)
    assistant = saved(assistant, options.output / "small-gemma4-assistant")

    versions = {module.__name__: module.__version__ for module in (torch, transformers)}
    results = {"versions": {"python": platform.python_version(), **versions}, "trained": trained}
    results |= golden(target, assistant, tokenizer, text)
    (folder / "golden.json").write_text(json.dumps(results) + "\n")
    for run in results["continuations"]:
        print(f"-----\n{run['prompt']}{run['text']}")
    print("-----\nperplexity {perplexity:.3f}, accepted {accepted_length:.2f}".format(**results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--target-seconds", type=float, default=70)
    parser.add_argument("--draft-seconds", type=float, default=40)
    parser.add_argument("--epochs", type=float, default=20, help="at most, for each model")
    parser.add_argument("--batch", type=int, default=64, help="windows in a step")
    parser.add_argument("--checks", type=int, default=12, help="times to measure held-out loss")
    parser.add_argument("--files", type=int, help="train on only this many files")
    transformers.logging.disable_progress_bar()
    main(parser.parse_args())
