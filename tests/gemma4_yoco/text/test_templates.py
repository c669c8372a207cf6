"""Every published template: what transformers renders, and nothing of a conversation lost."""

import hashlib
import json
import shutil
import time
from datetime import date
from functools import partial
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from gemma4_yoco.checkpoint import open_checkpoint
from gemma4_yoco.errors import PromptError
from kv_layout.prefix import _LAST_FEW
from tests.gemma4_yoco.text.families import (
    GEMMA_TEMPLATES,
    QWEN_TEMPLATES,
    TEMPLATES,
    published,
    template_file,
)

GOLDENS = Path(__file__).parents[2] / "goldens"
CASES = json.loads((GOLDENS / "chat.json").read_bytes())
USER = {"role": "user", "content": "Time?"}


def calling(*names, **fields):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in names]
    return {"role": "assistant", "content": None, "tool_calls": calls, **fields}


def result(name, content="noon"):
    return {"role": "tool", "tool_call_id": name, "content": content}


def tools(parameters):
    return [{"type": "function", "function": {"name": "ship", "parameters": parameters}}]


@pytest.fixture(params=TEMPLATES)
def name(request):
    return request.param


@pytest.fixture
def render(shared_data, name):
    return published(shared_data, name).render_chat


@pytest.mark.parametrize("case", CASES)
def test_prompts_are_transformers_own(render, name, case):
    text = render(**CASES[case]["input"]).replace(str(date.today()), "")
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == CASES[case]["digests"][name], text


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
@pytest.mark.parametrize("content", [None, "Let me look."])
def test_past_reasoning_is_read_under_any_name(render, key, content):
    text = render([USER, calling("clock", content=content, **{key: "Pondering"}), result("clock")])
    assert text.count("Pondering") == 1 and (content or "") in text


@pytest.mark.parametrize("with_ids", [True, False])
def test_parallel_calls_keep_their_own_results(render, name, with_ids):
    messages = [USER, calling("clock", "diary"), result("clock", "noon"), result("diary", "Monday")]
    text = render(messages)
    assert text.index("clock") < text.index("diary") and text.index("noon") < text.index("Monday")
    if name == "gptoss":
        assert 'diary to=assistant<|channel|>commentary<|message|>"Monday"' in text
    if with_ids:
        messages[2:] = messages[:1:-1]
    else:
        for each in (*messages[1]["tool_calls"], *messages[2:]):
            each.pop("id" if "id" in each else "tool_call_id")
    assert render(messages) == text


@pytest.mark.parametrize("content", ["I say", [{"type": "text", "text": "I say"}]], ids=repr)
def test_a_continued_answer_follows_its_reasoning(render, name, content):
    closing = {"gptoss": "<|end|><|start|>assistant<|channel|>final<|message|>"}
    closing |= dict.fromkeys(GEMMA_TEMPLATES, "\n<channel|>")
    ending = "Hm" + closing.get(name, "\n</think>\n\n") + "I say"
    answer = {"role": "assistant", "reasoning": "Hm", "content": content}
    text = render([USER, answer], continue_final_message=True, enable_thinking=True)
    assert text.startswith(render([USER], enable_thinking=True)) and text.endswith(ending)


@pytest.mark.parametrize("name", QWEN_TEMPLATES)  # of the family with recurrent state
@pytest.mark.parametrize("thinking", [False, True])
def test_the_next_turn_keeps_a_prompt_up_to_where_its_state_is_saved(shared_data, name, thinking):
    encode = partial(published(shared_data, name).encode_chat, enable_thinking=thinking)
    answer = {"role": "assistant", "reasoning": "Hm", "content": "Noon"}
    kept = encode([USER])[:-_LAST_FEW]
    assert encode([USER, answer, USER])[: len(kept)] == kept


def test_a_result_may_be_an_object(render):
    asked = [USER, calling("clock")]
    as_text = render([*asked, result("clock", '{"hour": "zwölf"}')])
    assert render([*asked, result("clock", {"hour": "zwölf"})]) == as_text
    with pytest.raises(PromptError, match=r"messages\[2\] has content that is not JSON"):
        render([*asked, result("clock", {"day": date.min})])


def test_every_system_message_is_rendered(render):
    first, second, late = ({"role": "developer", "content": f"Rule {n}"} for n in "ABC")
    text = render([first, second, USER, {"role": "model", "content": "Noon"}, late, USER])
    places = [text.index(each) for each in ("Rule A", "Rule B", "Time?", "Noon", "Rule C")]
    assert places == sorted(places)


def test_a_replayed_messages_empty_fields_change_nothing(render):
    answer = {"role": "assistant", "content": "Noon"}
    replayed = answer | {"tool_calls": [], "reasoning": None, "thinking": None}
    assert render([USER, replayed, USER]) == render([USER, answer, USER])


@pytest.mark.parametrize("name", [*GEMMA_TEMPLATES, "gptoss"])
def test_a_result_that_the_template_would_lose_is_refused(render):
    with pytest.raises(PromptError, match="must follow"):
        render([USER, result("clock")])


@pytest.mark.parametrize("name", GEMMA_TEMPLATES)
@pytest.mark.parametrize("thinking", [False, True])
def test_the_turn_opens_again_after_a_call_with_text(render, name, thinking):
    messages = [USER, calling("clock", content="Let me look."), result("clock")]
    empty_thought = "<|channel>thought\n<channel|>" if "31B" in name and not thinking else ""
    ending = f"<tool_response|>Let me look.<turn|>\n<|turn>model\n{empty_thought}"
    assert render(messages, enable_thinking=thinking).endswith(ending)


@pytest.mark.parametrize("name", GEMMA_TEMPLATES)
def test_later_calls_stay_in_the_models_turn(render):
    messages = [USER, calling("clock", content="Looking. "), result("clock")]
    turn = render([*messages, calling("diary"), result("diary")]).rpartition("<|turn>model\n")[2]
    assert "<tool_response|>Looking.<|tool_call>call:diary" in turn and "<turn|>" not in turn


@pytest.mark.parametrize("name", [*GEMMA_TEMPLATES, "gptoss"])  # Qwen's write any schema whole
def test_references_and_optional_values_read_as_if_written_in_place(render):
    address = {"type": "object", "properties": {"street": {"type": "string"}}}
    to, copies = {"$ref": "#/$defs/A"}, {"anyOf": [{"type": "integer"}, {"type": "null"}]}
    referring = {"properties": {"to": to, "copies": copies}, "$defs": {"A": address}}
    in_place = {"to": address, "copies": {"type": "integer", "nullable": True}}
    text = render([USER], tools=tools(referring))
    assert text == render([USER], tools=tools({"type": "object", "properties": in_place}))
    assert "street" in text and "JSON schema" not in text


class Letter(BaseModel):
    kind: Literal["airmail"]
    stamps: int


class Box(BaseModel):
    kind: Literal["freight"]
    kilograms: float


class Stop(BaseModel):
    harbour: str
    latitude: float
    onward: list["Stop"] = []


class Address(BaseModel):
    street: str = Field(description="Without its number")
    storey: int | None = None


@pytest.mark.parametrize(
    ("annotation", "words"),
    [
        (Address | None, "street storey Without"),
        (list[Address], "street storey"),
        (dict[str, Address], "street storey"),
        (tuple[Address, int], "street storey"),
        (Letter | Box, "airmail stamps freight kilograms"),
        (Stop, "harbour latitude onward"),
        (Literal["swift", "slowly"] | None, "swift slowly"),
        (Literal[250, 750], "250 750"),
    ],
)
def test_every_field_of_a_pydantic_tool_reaches_the_model(render, annotation, words):
    class Order(BaseModel):
        cargo: annotation = Field(None, description="What to send")

    text = render([USER], tools=tools(Order.model_json_schema()))
    assert [word for word in ["What to send", *words.split()] if word not in text] == []


def test_a_lost_name_is_missed_though_the_templates_own_text_has_it(render):
    chat = {"properties": dict.fromkeys(("user", "system"), {"type": "string"})}  # noqa: RUF024
    mapped = {"properties": {"a": {"type": "object", "additionalProperties": chat}}}
    assert render([USER], tools=tools(mapped)).count("user") > render(
        [USER], tools=tools({})
    ).count("user")


@pytest.mark.parametrize("name", [*GEMMA_TEMPLATES, "gptoss"])
def test_a_malformed_schema_is_refused_by_its_keyword_and_an_unset_one_is_left_out(render):
    def declared(**keywords):
        return render([USER], tools=tools({"properties": {"a": {"type": "object", **keywords}}}))

    for keyword in ("properties", "required", "enum", "allOf", "anyOf", "oneOf"):
        assert declared(**{keyword: None}) == declared()
        with pytest.raises(PromptError, match=rf"tools\[0\] .* {keyword} must be a.*, not True"):
            declared(**{keyword: True})
    assert declared(properties=[]) == declared()
    assert declared(type="string", required=True) == declared(type="string")


def doubling(levels):
    def pair(level):
        return {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/d{level - 1}"})}  # noqa: RUF024

    leaf = {"d0": {"properties": {"leaf": {}}}}
    return pair(levels) | {"$defs": leaf | {f"d{n}": pair(n) for n in range(1, levels)}}


@pytest.mark.parametrize(
    "schema",
    [
        doubling(200),
        {"properties": {"leaf": {"$ref": "#"}}},
        {"$ref": "#/$defs/leaf", "$defs": {"leaf": {"allOf": [{"$ref": "#/$defs/leaf"}]}}},
        {"properties": {"a": {"$ref": "leaf.json"}, "b": {"$ref": "#/none"}, "c": {"$ref": 1}}},
    ],
    ids=["doubling", "root", "cycle", "elsewhere"],
)
def test_a_schema_without_end_gives_a_prompt_of_bounded_size(render, schema):
    began = time.process_time()
    text = render([USER], tools=tools(schema))
    assert "leaf" in text and len(text) < 10 * len(json.dumps(schema)) + 3000
    assert time.process_time() - began < 5


def test_the_tokens_that_end_a_turn_are_stop_ids_whatever_the_configs(shared_data, name, tmp_path):
    tokenizer = published(shared_data, name)
    config = json.loads((GOLDENS / "llama/config.json").read_bytes()) | {"eos_token_id": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer.json").write_text(tokenizer.spec)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<eos>"}')
    shutil.copy(template_file(shared_data, name), tmp_path / "chat_template.jinja")
    stops = {tokenizer.piece(i) for i in open_checkpoint(tmp_path).generation.stop_ids}
    ends = {"gptoss": {"<|return|>", "<|call|>"}}
    ends |= {each: {"<turn|>", "<|tool_response>"} for each in GEMMA_TEMPLATES}
    assert stops == {"<eos>", *ends.get(name, ["<|im_end|>"])}
