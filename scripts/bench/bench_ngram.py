"""Time a task that copies from its prompt, with n-gram drafts and without.

python scripts/bench/bench_ngram.py [MODEL]
"""

import sys
import time
from functools import partial

from gemma4_yoco import LLM, SamplingParams
from gemma4_yoco.bench.timing import interleaved_medians

TEXT = (
    "The lighthouse on the northern cape was built in 1874, after three ships were lost on the "
    "reef in a single winter. Its first keeper climbed the 112 steps every four hours to wind the "
    "clockwork that turned the lens. He kept a diary of the weather, the passing ships and the "
    "birds that struck the glass on foggy nights. Supplies came by boat once a month, if the sea "
    "allowed it, and in bad years the family lived on salt fish and potatoes until spring."
)
PROMPT = f"Original:\n{TEXT}\n\nExact copy:\nThe lighthouse"
PARAMS = SamplingParams(max_tokens=96, temperature=0, ignore_eos=True)
REPEATS = 5


def seconds(llm: LLM) -> float:
    start = time.perf_counter()
    llm.generate(PROMPT, PARAMS)
    return time.perf_counter() - start


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    settings = {"prefix_cache": False, "max_model_len": 512, "max_num_seqs": 1}
    plain = LLM(model, **settings)
    llms = {"plain": plain, "ngram": LLM(plain, draft="ngram", **settings)}
    answers = {name: llm.generate(PROMPT, PARAMS)[0] for name, llm in llms.items()}
    timers = {name: partial(seconds, llm) for name, llm in llms.items()}
    without, drafted = interleaved_medians(timers, REPEATS).values()
    print(f"{without:.2f} s without drafts and {drafted:.2f} s with: {without / drafted:.2f} times")
    print(f"accepted length: {answers['ngram'].accepted_length:.2f}")
    print(f"same tokens: {answers['plain'].token_ids == answers['ngram'].token_ids}")


if __name__ == "__main__":
    main(*sys.argv[1:])
