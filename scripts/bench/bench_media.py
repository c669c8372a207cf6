"""Images and audio at E4B's shape, against transformers. It needs torch and torchvision.

All of it is one section, since most of its time goes to loading and compiling.
"""

import argparse
import gc
import os
import statistics
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from targets import Results, Target, parser_for, run

from gemma4_yoco import LLM, SamplingParams
from gemma4_yoco.bench.candidates import transformers_caveat
from gemma4_yoco.checkpoint import presets
from gemma4_yoco.checkpoint.to_transformers import (
    import_peer,
    transformers_inputs,
    transformers_model,
    with_towers,
)
from gemma4_yoco.engine.inputs import Prompt

FIRST = SamplingParams(max_tokens=1, temperature=0)
QUESTION = {"type": "text", "text": "What is in it?"}
ROWS = 16  # the last ones of a prompt, whose distributions are compared
TINY_TOWERS = {
    "vision_config": {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    | {"num_attention_heads": 1, "num_key_value_heads": 1, "use_clipped_linears": True},
    "audio_config": {"num_hidden_layers": 1, "hidden_size": 32},
}


def photo(seed: int) -> Image.Image:
    coarse = np.random.default_rng(seed).integers(256, size=(24, 32, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((640, 480))


def turn(images: list[Image.Image], *others: Any) -> list[dict[str, Any]]:
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, *others, QUESTION]}]


def medians(calls: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """In milliseconds. The calls take turns, after a lap that is not counted."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(own[1:]) for name, own in times.items()}


class Peer:
    """transformers, with the engine's weights."""

    def __init__(self, llm: LLM, dtype: str) -> None:
        self.torch, transformers = import_peer()
        self.torch.backends.cudnn.allow_tf32 = False
        device = "cpu" if llm.config.device.is_cpu else "cuda"
        text = transformers_model(llm.config.checkpoint, dtype, device)
        self.model = with_towers(text, llm.config.towers)
        budget = llm.config.media.budget or 280
        self.processor = transformers.Gemma4ImageProcessor(max_soft_tokens=budget)

    def logprobs(self, prompt: Prompt) -> np.ndarray:
        inputs = transformers_inputs(self.model, len(prompt), prompt.media)
        return self._logits(prompt, inputs, ROWS).float().log_softmax(-1).cpu().numpy()

    def pixels(self, image: Image.Image) -> dict[str, Any]:
        inputs = self.processor(image, return_tensors="pt").to(self.model.device)
        return {name: inputs[name] for name in ("pixel_values", "image_position_ids")}

    def first_token(self, prompt: Prompt, pixels: dict[str, Any]) -> int:
        return int(self._logits(prompt, pixels, 1).argmax())

    def _logits(self, prompt: Prompt, inputs: dict[str, Any], rows: int) -> Any:
        ids = self.torch.tensor([prompt.token_ids.tolist()], device=self.model.device)
        with self.torch.inference_mode():
            return self.model(ids, use_cache=True, logits_to_keep=rows, **inputs).logits[0]


def e4b(args: argparse.Namespace) -> Results:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    began, figures, targets = time.perf_counter(), dict[str, Any](), list[Target]()

    def part[T](name: str, work: Callable[[], T]) -> T | None:
        """Prints what it gives, and goes on if it fails."""
        try:
            result = work()
        except Exception:
            traceback.print_exc()
            result = None
        shown = figures.setdefault(name, result) if isinstance(result, dict) else ""
        print(f"{time.perf_counter() - began:6.1f} s  {name} {shown}", flush=True)
        return result

    def judge(name: str, pair: dict[str, float] | None, a: str, b: str, **bounds: float) -> None:
        targets.append(Target(name, pair[a] / pair[b] if pair else None, **bounds))
        print(targets[-1], flush=True)

    for name in ("Gemma4ImageProcessor", "Gemma4ForConditionalGeneration"):
        getattr(import_peer()[1], name)  # now: imports crawl while other threads trace
    settings: dict[str, Any] = {"max_num_seqs": 1, "prefix_cache": False, "dtype": "bfloat16"}
    settings |= {"max_model_len": 8448, "kv_cache_bytes": 2**30}
    repeats, length = 15, 8192
    if args.tiny:
        presets.TOWERS["tiny"] = presets.TOWERS["gemma-4-E4B"] | TINY_TOWERS
        settings |= {"max_model_len": 1024, "mm_processor_kwargs": {"max_soft_tokens": 70}}
        settings |= {"max_batch_tokens": 256}
        repeats, length = 1, 256
    fast = LLM("random:tiny" if args.tiny else "random:gemma-4-E4B", **settings)
    slow = LLM(fast, **settings, fast_prefill=False)
    scorer, reader = LLM(fast, **settings), LLM(fast, **settings)
    blind = LLM(fast, **settings, language_model_only=True)

    noise = np.random.default_rng(0).normal(0, 0.1, 5 * 16_000)
    image, text = photo(0), [2, *(i % 200 + 200 for i in range(length - 1))]
    one, eight = (fast.inputs.chat(turn(list(map(photo, range(n))))) for n in (1, 8))
    both = fast.inputs.chat(turn([image], {"type": "audio", "audio": noise}))
    part("loaded", lambda: {"tokens": [len(one), len(eight), len(both)]})

    with ThreadPoolExecutor(4) as compilers:  # each engine compiles its own programs
        ours = compilers.submit(part, "scored", lambda: scorer.next_logprobs(both, last=ROWS)[0])
        for name, llm, prompts in (
            ("compiled fast prefill", fast, [eight, one]),
            ("compiled slow prefill", slow, [eight]),
            ("compiled text", reader, [text]),
        ):
            compilers.submit(part, name, partial(each_alone, llm, prompts))
        exact = part("transformers in float32", lambda: Peer(fast, "float32").logprobs(both))
        gc.collect()
        part("freed", lambda: import_peer()[0].cuda.empty_cache())
        peer: Any = part("transformers in bfloat16", lambda: Peer(fast, "bfloat16"))

    def errors() -> dict[str, float]:
        rounded = {"ours": ours.result(), "transformers": peer.logprobs(both)}
        return {name: float(np.sqrt(np.mean((x - exact) ** 2))) for name, x in rounded.items()}

    found = part("RMS error of log-probabilities", errors)
    judge("bfloat16 error ÷ transformers' own", found, "ours", "transformers", most=1.5)

    calls = {
        name: partial(llm.generate, [eight], FIRST) for name, llm in (("on", fast), ("off", slow))
    }
    found = part("eight images, ms", lambda: medians(calls, repeats))
    judge("eight images: fast prefill off ÷ on", found, "off", "on", least=1.25)

    def one_image() -> dict[str, float]:
        if caveat := transformers_caveat():
            print(caveat, flush=True)
        pixels = peer.pixels(image)
        calls = {
            "ours": lambda: fast.chat(turn([image]), FIRST),
            "transformers": lambda: peer.first_token(one, peer.pixels(image)),
            "ours, preprocessed": lambda: fast.generate([one], FIRST),
            "transformers, preprocessed": lambda: peer.first_token(one, pixels),
        }
        return medians(calls, repeats)

    found = part("one image, ms", one_image)
    judge("one image: transformers ÷ ours", found, "transformers", "ours", least=3)

    calls = {"towers": partial(reader.generate, text, FIRST)}
    calls["none"] = partial(blind.generate, text, FIRST)
    found = part(f"{length} tokens of text, ms", lambda: medians(calls, repeats))
    judge("text: with towers ÷ language_model_only", found, "towers", "none", most=1.02)
    return figures, targets


def each_alone(llm: LLM, prompts: list[Any]) -> None:
    for prompt in prompts:
        llm.generate([prompt], FIRST)


SECTIONS = {"E4B": e4b}

if __name__ == "__main__":
    run(SECTIONS, parser_for(__doc__, SECTIONS).parse_args())
