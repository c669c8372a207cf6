"""`/v1/chat/completions`: an answer, with the model's reasoning and tool calls set apart."""

import uuid
from collections import Counter

from gemma4_yoco.engine.async_engine import Token
from gemma4_yoco.errors import PromptError
from gemma4_yoco.server import conversation
from gemma4_yoco.server.choice import Choice, Piece
from gemma4_yoco.server.errors import ApiError
from gemma4_yoco.server.grammar import Grammar, checked
from gemma4_yoco.server.job import LEAST_LOGPROB, Job, Json, Served
from gemma4_yoco.server.protocol import ChatRequest
from gemma4_yoco.server.tools import Call, CallReader, Tools
from gemma4_yoco.server.vocabulary import Constraint
from gemma4_yoco.text import TextStream


class ChatJob(Job):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _request: ChatRequest

    def __init__(self, served: Served, fields: Json) -> None:
        request, tokenizer = ChatRequest.parse(fields), served.tokenizer
        super().__init__(served, request, prompts=1)
        self._begun: set[int] = set()
        self._calls: Counter[int] = Counter()  # streamed so far, by choice

        tools = Tools(request, tokenizer)
        try:
            variables = conversation.variables(request, tokenizer.chat_variables)
            messages = conversation.messages(request, tokenizer.chat_variables)
            text = conversation.render(tokenizer, messages, variables)
        except PromptError as error:
            raise ApiError(str(error), "messages") from None
        ids = served.encode(text, tokenizer.encode_rendered, "messages")
        most = request.max_completion_tokens or request.max_tokens
        room = served.room(ids, most, "messages")
        constraint = self._form(tools, ids, thinking=variables.get("enable_thinking", False))

        logprobs = (request.top_logprobs or 0) if request.logprobs else None
        answer_is_call = tools.forced and not tools.native
        for number in range(request.n):
            params = request.sampling(number, most or room, logprobs)
            stop = () if answer_is_call else tuple(params.stop)  # stop strings cut content alone
            choice = Choice(
                ids,
                params,
                TextStream(tokenizer, ids, stop, params.skip_special_tokens),
                constraint and constraint.copy(),
                answer_is_call=answer_is_call,
            )
            if request.tools and tools.native:
                choice.call_reader = CallReader(tokenizer, served.vocabulary)
            self.choices.append(choice)

    def _form(self, tools: Tools, prompt: list[int], thinking: bool) -> Constraint | None:
        request, grammar = self._request, Grammar(self._served.tokenizer)
        schema = request.answer_schema
        if schema is None and not request.tools:
            return None
        answer = None if schema is None else grammar.json(checked(schema, "response_format"))
        start = f"{grammar.preamble(prompt, thinking)} {tools.rule(grammar, answer)}"
        param = "tools" if request.tools else "response_format"
        return self._constraint(grammar.lark(start), param)

    def first_chunks(self) -> list[Json]:
        """The `openai` client needs choices to begin in order, and counts twice any logprobs that
        a later choice begins with."""
        return [self.chunk(index, Piece()) for index in range(len(self.choices))]

    def _write(self, index: int, piece: Piece) -> Json:
        message: Json = {}
        if index not in self._begun:
            self._begun.add(index)
            message = {"role": "assistant", "content": None if piece.calls else ""}
        if piece.text:
            message["content"] = piece.text
        if piece.reasoning:
            message["reasoning"] = message["reasoning_content"] = piece.reasoning
        if piece.calls:
            message["tool_calls"] = [self._call(index, call) for call in piece.calls]
        logprobs = None
        if self._request.logprobs:
            logprobs = {"content": [self._logprobs(token) for token in piece.tokens]}
        return {"delta" if self.streamed else "message": message, "logprobs": logprobs}

    def _call(self, index: int, call: Call) -> Json:
        entry = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        place = {"index": self._calls[index]} if self.streamed else {}
        self._calls[index] += 1
        return {**place, **entry, "function": call._asdict()}

    def _logprobs(self, token: Token) -> Json:
        vocabulary = self._served.vocabulary

        def entry(token_id: int, logprob: float) -> Json:
            return {
                "token": vocabulary.spelling(token_id),
                "logprob": max(logprob, LEAST_LOGPROB),
                "bytes": list(vocabulary.bytes_of(token_id)),
            }

        top = [entry(*alternative) for alternative in token.top.items()]
        return entry(token.id, token.logprob) | {"top_logprobs": top}
