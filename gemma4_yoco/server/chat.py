"""`/v1/chat/completions`: an answer, with the model's reasoning and tool calls set apart."""

import uuid
from collections import Counter

from gemma4_yoco.engine.async_engine import Token
from gemma4_yoco.errors import PromptError, SettingError
from gemma4_yoco.media.parts import Given
from gemma4_yoco.media.processor import Expanded
from gemma4_yoco.server import conversation
from gemma4_yoco.server.calls import CallDelta
from gemma4_yoco.server.choice import Piece
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.grammar import ANY_TEXT, SHORT_TEXT, Grammar
from gemma4_yoco.server.job import LEAST_LOGPROB, Job, Json, Served
from gemma4_yoco.server.protocol import ChatRequest
from gemma4_yoco.server.structured import answer_rule
from gemma4_yoco.server.tools import Tools
from gemma4_yoco.server.vocabulary import Constraint
from gemma4_yoco.text.messages import text_of


class ChatJob(Job):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _request: ChatRequest

    def __init__(self, served: Served, fields: Json) -> None:
        request, tokenizer = ChatRequest.parse(fields), served.tokenizer
        super().__init__(served, request, prompts=1)
        self._begun: set[int] = set()
        self._calls: Counter[int] = Counter()  # begun so far, by choice

        grammar = Grammar(tokenizer)
        tools = Tools(request, tokenizer, served.vocabulary, grammar)
        self._prompt_text, thinking, unread, last = conversation.render(
            request, tokenizer, served.media
        )
        most = request.max_completion_tokens or request.max_tokens
        ids = self._prompt_ids(self._prompt_text, most, "messages")
        ids, media = self._with_media(ids, unread) if unread else (ids, ())
        room = served.room(ids, most, "messages")
        constraint = self._turn(grammar, tools, ids, thinking)
        self._echo = (
            text_of(last["content"]) if request.echo and last["role"] == "assistant" else ""
        )

        logprobs = (request.top_logprobs or 0) if request.logprobs else None
        for number in range(request.n):
            params = request.sampling(number, most or room, logprobs, request.prompt_logprobs)
            choice = self._add_choice(ids, params, constraint, split_reasoning=True)
            choice.call_reader, choice.media = tools.reader(ids), media

    def _with_media(self, ids: list[int], unread: list[Given]) -> Expanded:
        for name in ("truncate_prompt_tokens", "media_io_kwargs"):
            if getattr(self._request, name):
                raise ApiError(f"{name} cannot be used with images, audio or video", name)
        try:
            return self._served.media.expand(ids, unread, self._request.mm_processor_kwargs)
        except SettingError as error:
            raise ApiError(str(error), "mm_processor_kwargs") from None
        except PromptError as error:
            raise ApiError(str(error), "messages") from None

    def _turn(
        self, grammar: Grammar, tools: Tools, prompt: list[int], thinking: bool
    ) -> Constraint | None:
        request = self._request
        answer, param = answer_rule(request, grammar)
        if answer is None and not request.tools:
            return self._constraint(None, param)
        calls = tools.rule()
        if calls and request.structured_outputs and request.structured_outputs.grammar:
            raise ApiError("a grammar cannot be used with tools, whose tokens it may hold", param)
        param = "tools" if request.tools and answer is None else param
        answer = None if tools.forced else answer or ANY_TEXT
        thought = ANY_TEXT if thinking else None
        if request.tools and not thinking:  # Gemma 4 may open one all the same
            thought = SHORT_TEXT if tools.forced else ANY_TEXT
        start = grammar.turn(prompt, answer, calls, thought)
        return self._constraint(grammar.source(start), param)

    def whole(self, pieces: list[list[Piece]]) -> Json:
        return super().whole(pieces) | self._about_prompt()

    def first_chunks(self) -> list[Json]:
        """The `openai` client needs choices to begin in order, and counts twice any logprobs that
        a later choice begins with."""
        return [self.chunk(index, Piece()) for index in range(len(self.choices))]

    def chunk(self, index: int, piece: Piece) -> Json:
        about = {} if self._begun else self._about_prompt(scores=False)
        chunk = super().chunk(index, piece) | about
        if index == 0 and piece.tokens and self.choices[0].generated == 1:
            chunk |= self._prompt_scores(self.choices[0])  # known only from the first token on
        return chunk

    def _about_prompt(self, *, scores: bool = True) -> Json:
        request, choice = self._request, self.choices[0]
        about = self._prompt_scores(choice) if scores else {}
        if request.return_token_ids:
            about["prompt_token_ids"] = choice.prompt
        if request.return_prompt_text:
            about["prompt_text"] = self._prompt_text
        return about

    def _write(self, index: int, piece: Piece) -> Json:
        message: Json = {}
        text = piece.text
        if index not in self._begun:
            self._begun.add(index)
            message = {"role": "assistant", "content": None if piece.calls else ""}
            text = self._echo + text
        if text:
            message["content"] = text
        if piece.reasoning and self._request.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = piece.reasoning
        if piece.calls:
            message["tool_calls"] = [self._call(index, call) for call in piece.calls]
        logprobs = None
        if self._request.logprobs:
            logprobs = {"content": [self._logprobs(token) for token in piece.tokens]}
        return {"delta" if self.streamed else "message": message, "logprobs": logprobs}

    def _call(self, index: int, call: CallDelta) -> Json:
        entry: Json = {"function": {"arguments": call.arguments}}
        if call.name is not None:
            self._calls[index] += 1
            entry = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            entry["function"] = call._asdict()
        return {"index": self._calls[index] - 1, **entry} if self.streamed else entry

    def _logprobs(self, token: Token) -> Json:
        def entry(token_id: int, logprob: float) -> Json:
            return {
                "token": self._spelling(token_id),
                "logprob": max(logprob, LEAST_LOGPROB),
                "bytes": list(self._served.vocabulary.bytes_of(token_id)),
            }

        top = [entry(*alternative) for alternative in token.top.items()]
        return entry(token.id, token.logprob) | {"top_logprobs": top}
