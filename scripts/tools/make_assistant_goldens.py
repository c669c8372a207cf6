"""Write tests/goldens/assistant-* with transformers. They draft for gemma4-e4b-like.

    python scripts/tools/make_assistant_goldens.py

Each folder's golden.safetensors holds, for the target's golden prompt i:

    logits.i  [3, vocabulary]  of three drafts in a row, after the target's first token;
                               -inf for the tokens that the centroid head does not score
"""

import torch
import transformers
from make_goldens import GLOBAL, GOLDENS, MODELS, SLIDING, load, seeded_weight
from safetensors.torch import load_file, save_file
from transformers import Gemma4AssistantConfig, Gemma4AssistantForCausalLM, PreTrainedModel

TARGET, DRAFTS = "gemma4-e4b-like", 3
TEXT = MODELS[TARGET] | {
    "hidden_size": 24,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 2,
    "layer_types": [SLIDING, GLOBAL],
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "final_logit_softcapping": None,
}


def make_assistant(centroids: bool) -> PreTrainedModel:
    config = Gemma4AssistantConfig(
        text_config=TEXT,
        backbone_hidden_size=MODELS[TARGET]["hidden_size"],
        use_ordered_embeddings=centroids,
        num_centroids=16,
        centroid_intermediate_top_k=3,
    )
    model = Gemma4AssistantForCausalLM(config).to(torch.bfloat16)
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("token_ordering"):
            tensor.copy_(torch.randperm(len(tensor)))
        else:
            tensor.copy_(seeded_weight("gemma4", name, tensor.shape))
    return model


def draft(target: PreTrainedModel, assistant: PreTrainedModel, ids: torch.Tensor) -> torch.Tensor:
    out = target(
        ids[None], use_cache=False, output_hidden_states=True, return_shared_kv_states=True
    )
    token, state, rows = out.logits[:, -1:].argmax(-1), out.hidden_states[-1][:, -1:], []
    for _ in range(DRAFTS):
        step = assistant(
            inputs_embeds=torch.cat([target.get_input_embeddings()(token), state], -1),
            position_ids=torch.tensor([[len(ids)]]),
            shared_kv_states=out.shared_kv_states,
        )
        token, state, logits = step.logits.argmax(-1), step.last_hidden_state, step.logits[0, 0]
        unscored = (logits == logits.min()) & assistant.config.use_ordered_embeddings
        rows.append(logits.masked_fill(unscored, -torch.inf))
    return torch.stack(rows)


def main() -> None:
    target = load(GOLDENS / TARGET)
    prompts = load_file(GOLDENS / TARGET / "golden.safetensors")
    for name, centroids in (("assistant-centroids", True), ("assistant-dense", False)):
        make_assistant(centroids).save_pretrained(GOLDENS / name)
        assistant = Gemma4AssistantForCausalLM.from_pretrained(
            GOLDENS / name, dtype=torch.float32, attn_implementation="eager"
        )
        logits = [draft(target, assistant, prompts[f"prompt.{i}"].long()) for i in range(4)]
        golden = {f"logits.{i}": rows for i, rows in enumerate(logits)}
        save_file(golden, GOLDENS / name / "golden.safetensors")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        main()
