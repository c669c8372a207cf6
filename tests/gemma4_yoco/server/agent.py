"""A tool with a nested argument, and a scripted Gemma that uses it as an agent's model would."""

import json

from pydantic import BaseModel

from tests.gemma4_yoco.server.scripted import Scripted

Q = '<|"|>'
THOUGHT = "<|channel>thought\nHm<channel|>"
_ORDER = f"{{copies:2,to:{{floor:3,street:{Q}Köln 1{Q}}}}}"
CALL = f"<|tool_call>call:ship{{express:true,order:{_ORDER}}}<tool_call|>"
RESULT, ANSWER = "parcel-4711", "It is on its way."


class Address(BaseModel):
    floor: int
    street: str


class Order(BaseModel):
    copies: int | None
    to: Address


class Ship(BaseModel):
    express: bool
    order: Order


ORDER = Order(to=Address(street="Köln 1", floor=3), copies=2)


class Shipper(Scripted):
    """Calls only if the prompt shows the nested fields, and answers only if it has the result."""

    def submit(self, request):
        prompt = self.tokenizer.decode(request.prompt.token_ids, skip_special_tokens=False)
        if RESULT in prompt:
            self.script = ANSWER
        elif "street" in prompt and "floor" in prompt:
            self.script = (THOUGHT if "think" in prompt else "") + CALL
        else:
            self.script = "I see no such tool."
        super().submit(request)


def prompt_of(service):
    """The text of the latest request's prompt."""
    return service.tokenizer.decode(service.requests[-1].prompt, skip_special_tokens=False)


def events_of(reply):
    """The JSON of each server-sent event, which must be named for its type."""
    events = []
    for text in reply.text.removesuffix("\n\n").split("\n\n"):
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
