"""The routes that only tokenise: vLLM's `/tokenize` and `/detokenize`, and `count_tokens`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from pydantic import Field

from gemma4_yoco.server.errors import ApiError, unsupported
from gemma4_yoco.server.job import Json, Served
from gemma4_yoco.server.messages.request import CountTokensRequest
from gemma4_yoco.server.protocol import Items, Strict
from gemma4_yoco.server.translation import chat_job

MAX_TOKENS = 2**20  # clients count a prompt to learn whether it fits, so this is above the context


class TokenizeRequest(Strict, extra="allow"):
    """Beside `messages`, the other fields are a chat request's."""

    model: str | None = None
    prompt: str | None = None
    messages: Items[Json] | None = Field(None, examples=[[{"role": "user", "content": "Hi"}]])
    add_special_tokens: bool | None = None  # by default to a prompt, and not to a conversation
    return_token_strs: bool = False


class DetokenizeRequest(Strict):
    model: str | None = None
    tokens: Items[int] = Field(max_length=MAX_TOKENS)


def tokenize(served: Served, fields: Json) -> Json:
    request, tokenizer = TokenizeRequest.parse(fields), served.tokenizer
    served.check_name(request.model)
    if (request.prompt is None) == (request.messages is None):
        raise ApiError("give either prompt or messages", "prompt")
    with _beyond_the_context(served) as counting:
        if request.prompt is None:
            chat = {"messages": request.messages, "add_special_tokens": request.add_special_tokens}
            ids = chat_job(counting, chat | (request.model_extra or {}), {}).choices[0].prompt
        elif name := next(iter(request.model_extra or {}), None):
            raise unsupported(name)
        else:
            as_it_is = request.add_special_tokens is False or not request.prompt
            encode = tokenizer.encode_rendered if as_it_is else tokenizer.encode
            ids = counting.encode(request.prompt, encode, "prompt")
    pieces = [tokenizer.piece(i) for i in ids] if request.return_token_strs else None
    sizes = {"count": len(ids), "max_model_len": served.max_model_len}
    return sizes | {"tokens": ids, "token_strs": pieces}


def detokenize(served: Served, fields: Json) -> Json:
    request = DetokenizeRequest.parse(fields)
    served.check_name(request.model)
    if outside := [i for i in request.tokens if not 0 <= i < served.vocab_size]:
        message = f"the token id {outside[0]} is outside the vocabulary of {served.vocab_size}"
        raise ApiError(message, "tokens")
    return {"prompt": served.tokenizer.decode(request.tokens, skip_special_tokens=False)}


def count_tokens(served: Served, fields: Json) -> Json:
    request = CountTokensRequest.parse(fields)
    with _beyond_the_context(served) as counting:
        [choice] = chat_job(counting, request.as_chat(), request.params).choices
    return {"input_tokens": len(choice.prompt)}


@contextmanager
def _beyond_the_context(served: Served) -> Iterator[Served]:
    limit = max(served.max_model_len, MAX_TOKENS)
    try:
        yield replace(served, max_model_len=limit)
    except ApiError as error:
        if error.code != "context_length_exceeded":
            raise
        raise ApiError(f"at most {limit:,} tokens are counted", error.param) from None
