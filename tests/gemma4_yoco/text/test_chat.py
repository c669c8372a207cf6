from datetime import datetime

import pytest

from gemma4_yoco.errors import InputError, PromptError
from gemma4_yoco.text import load_tokenizer


def user(content):
    return [{"role": "user", "content": content}]


def parts(*texts):
    return user([{"type": "text", "text": text} for text in texts])


def test_gemma_matches_the_published_conversation(gemma, golden):
    case = golden("chat_template_golden")
    assert gemma.render_chat(case["messages"]) == case["rendered_text"]
    assert gemma.encode_chat(case["messages"]) == case["ids"]


def test_keywords_reach_the_template(gemma):
    text = gemma.render_chat(user("Hi"), enable_thinking=True, add_generation_prompt=False)
    assert text == "<bos><|turn>system\n<|think|>\n<turn|>\n<|turn>user\nHi<turn|>\n"


def test_smollm_matches_transformers(smollm):
    system = [1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018]
    system += [411, 407, 19712, 8182, 2, 198]
    assert smollm.encode_chat(user("Hi")) == [
        *system,
        1,
        4093,
        198,
        26843,
        2,
        198,
        1,
        520,
        9531,
        198,
    ]


def test_a_template_that_reads_parts_gets_them_as_they_are(gemma):
    assert gemma.render_chat(parts("a ", "b")) == gemma.render_chat(user("ab"))


@pytest.mark.parametrize(
    "template", ["{{ messages[0].content }}", "{{ '' + messages[0].content }}"]
)
def test_any_other_template_gets_them_joined(make_llama, template):
    assert make_llama(chat_template=template).render_chat(parts("a", "b")) == "a\nb"


def test_the_template_alone_writes_the_bos(make_llama):
    llama = make_llama(chat_template="{{ bos_token }}a", bos_token={"content": "<s>"})
    assert llama.encode_chat(user("")) == [1, 259, 260]


def test_templates_have_what_transformers_gives_them(make_llama):
    template = (
        "  {% for m in messages %}\n{{ m | tojson }}{% break %}{% endfor %}\n"
        "{{ strftime_now('%Y') }} {{ tools is none }}"
    )
    llama = make_llama(chat_template=[{"name": "default", "template": template}])
    expected = f'{{"role": "user", "content": "<é>"}}{datetime.now().year} True'
    assert llama.render_chat(user("<é>") * 2) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must\nalternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_failing_template_gives_one_line(make_llama, template, cause):
    llama = make_llama(chat_template=template)
    with pytest.raises(PromptError, match=f"^.*{cause}.*$"):
        llama.render_chat(user("a"))


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "non-empty list"),
        ("Hi", "non-empty list"),
        (user("Hi")[0], "non-empty list"),
        (["Hi"], "must be an object"),
        ([{"content": "Hi"}], "roles"),
        ([{"role": "User", "content": "Hi"}], "not 'User'"),
        (user("Hi") + user(None), r"messages\[1\] needs content"),
        (user(3), "needs content"),
        (user(["Hi"]), "has a part"),
        (parts(None), "has a part"),
        (user("\ud83d"), "lone surrogate"),
        (user([{"type": "image_url", "image_url": {"url": "cat.png"}}]), "text-only"),
        (user([{"type": "input_audio"}]), "text-only"),
        (user([{"video": "cat.mp4"}]), "text-only"),
    ],
)
def test_a_malformed_conversation_is_refused(builtin, messages, cause):
    with pytest.raises(PromptError, match=cause):
        builtin.encode_chat(messages)


def test_templates_have_what_qwens_and_gpt_osss_use(make_llama):
    template = (
        "{% macro effort() %}{% if level is not defined %}{% set level = 'medium' %}{% endif %}"
        "{{ level }}{% endmacro %}{{ effort() }} "
        "{% set seen = namespace(count=0) %}{% for m in messages[::-1] %}"
        "{% set seen.count = seen.count + (loop.previtem is undefined) %}"
        "{{ m.content.split('</think>')[-1].lstrip('\n') if m.content.startswith('<') }}"
        "{% for key, value in m | items if key == 'role' %} {{ value | tojson | safe }}{% endfor %}"
        "{% endfor %} {{ seen.count }}"
    )
    llama = make_llama(chat_template=template)
    assert llama.render_chat(user("<think>a</think>\nb")) == 'medium b "user" 1'
    assert llama.chat_variables == {"level", "messages"}


def test_a_users_template_and_variables_replace_the_checkpoints(make_llama, tmp_path):
    make_llama(chat_template="theirs", bos_token="<s>")
    source, file = "{{ bos_token }}{{ mood }} {{ messages[0].content }}", tmp_path / "own.jinja"
    file.write_text(source)
    for given in (source, file, str(file)):
        llama = load_tokenizer(tmp_path, 1, chat_template=given, chat_template_kwargs={"mood": "a"})
        assert llama.render_chat(user("Hi")) == "<s>a Hi"
        assert llama.render_chat(user("Hi"), mood="b") == "<s>b Hi"
    assert load_tokenizer(None, None, chat_template=source).render_chat(user("Hi")) == "<bos> Hi"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"chat_template": "missing.jinja"}, "No such file"),
        ({"chat_template": "{% if %}"}, "Expected an expression"),
        ({"chat_template": "{{ message }}"}, "never reads"),
        ({"chat_template": 3}, "a path or Jinja text"),
        ({"chat_template_kwargs": "{}"}, "names to values"),
        ({"chat_template_kwargs": {"tools": []}}, "cannot hold tools"),
    ],
)
def test_a_users_bad_template_is_refused_on_loading(given, cause):
    with pytest.raises(InputError, match=cause):
        load_tokenizer(None, None, **given)


@pytest.mark.parametrize("form", ["list", "files"])
def test_a_template_named_tool_use_renders_conversations_with_tools(make_llama, tmp_path, form):
    sources = {"default": "plain", "tool_use": "{{ tools[0].function.name }}"}
    named = [{"name": name, "template": source} for name, source in sources.items()]
    if form == "files":
        (tmp_path / "chat_template.jinja").write_text(sources["default"])
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(sources["tool_use"])
    llama = make_llama(chat_template=named if form == "list" else "old")
    assert llama.render_chat(user("Hi")) == "plain"
    assert llama.render_chat(user("Hi"), tools=[{"function": {"name": "clock"}}]) == "clock"


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        (user("Hi"), {"tools": [{"function": {"name": "f"}}]}, "no place for tools"),
        (user("Hi"), {"tools": [print]}, "JSON objects"),
        ([{"role": "assistant", "tool_calls": [{"name": "f"}]}], {}, "no place for past"),
        ([{"role": "assistant", "tool_calls": ["f"]}], {}, "named functions"),
        (user("Hi"), {"continue_final_message": True, "add_generation_prompt": True}, "false"),
    ],
)
def test_what_a_template_cannot_render_is_refused(builtin, messages, options, cause):
    with pytest.raises(PromptError, match=cause):
        builtin.render_chat(messages, **options)
