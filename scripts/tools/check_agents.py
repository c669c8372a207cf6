"""Run a tool-using agent in each popular library, with its default settings, against a server.

    pip install openai-agents 'pydantic-ai-slim[openai,anthropic]' litellm \\
        langchain langchain-openai langchain-anthropic
    python scripts/tools/check_agents.py http://127.0.0.1:8000

The tool's argument is a nested Pydantic model. A run passes if the tool gets the right order and
the answer follows. Any model that can call tools will do; serve_scripted.py stands in for one.
"""

import argparse
import asyncio
import json
import os
import sys
import urllib.request
from collections.abc import Awaitable, Callable
from functools import partial

from pydantic import BaseModel

QUESTION = "Ship 2 copies to 'Köln 1', on level 3, by express."
NO_UPLOADS = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_TELEMETRY": "False",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


class Address(BaseModel):
    floor: int
    street: str


class Order(BaseModel):
    copies: int | None
    to: Address


class Arguments(BaseModel):
    express: bool
    order: Order


shipped: list[Order] = []


def ship(express: bool, order: Order) -> str:
    """Sends an order, and returns its tracking number."""
    shipped.append(order)
    return "parcel-4711"


async def agents_sdk(model: str, streamed: bool) -> str:
    from agents import Agent, Runner, function_tool

    agent = Agent(name="shipper", model=f"openai/{model}", tools=[function_tool(ship)])
    if not streamed:
        return (await Runner.run(agent, QUESTION)).final_output
    result = Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def pydantic_ai(provider: str, model: str, streamed: bool) -> str:
    from pydantic_ai import Agent

    agent = Agent(f"{provider}:{model}", tools=[ship])
    if not streamed:
        return (await agent.run(QUESTION)).output
    async with agent.run_stream(QUESTION) as result:
        return await result.get_output()


async def langchain(provider: str, model: str, streamed: bool) -> str:
    from langchain.agents import create_agent

    agent = create_agent(f"{provider}:{model}", tools=[ship], name="shipper")
    state = {"messages": [{"role": "user", "content": QUESTION}]}
    if not streamed:
        return agent.invoke(state)["messages"][-1].text
    chunks = [chunk for chunk, _ in agent.stream(state, stream_mode="messages")]
    return "".join(chunk.text for chunk in chunks if chunk.type == "AIMessageChunk")


async def litellm(provider: str, model: str, streamed: bool) -> str:
    import litellm

    litellm.suppress_debug_info = True
    function = {"name": "ship", "parameters": Arguments.model_json_schema()}
    tools = [{"type": "function", "function": function | {"description": ship.__doc__}}]
    messages = [{"role": "user", "content": QUESTION}]
    for _ in range(3):
        reply = litellm.completion(f"{provider}/{model}", messages, tools=tools, stream=streamed)
        if streamed:
            reply = litellm.stream_chunk_builder(list(reply))
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            result = ship(**dict(Arguments.model_validate_json(call.function.arguments)))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


AGENTS: dict[str, Callable[[str, bool], Awaitable[str]]] = {
    "Agents SDK": agents_sdk,
    **{
        f"pydantic-ai, {p}": partial(pydantic_ai, p) for p in ("openai", "openai-chat", "anthropic")
    },
    **{f"LangChain, {p}": partial(langchain, p) for p in ("openai", "anthropic")},
    **{f"LiteLLM, {p}": partial(litellm, p) for p in ("openai", "hosted_vllm", "anthropic")},
}


async def check(model: str) -> int:
    """How many runs failed."""
    wanted, failures = Order(copies=2, to=Address(floor=3, street="Köln 1")), 0
    for name, agent in AGENTS.items():
        for streamed in (False, True):
            shipped.clear()
            try:
                outcome = await agent(model, streamed)
                passed = shipped == [wanted] and bool(outcome)
            except Exception as error:  # each library has its own
                outcome, passed = repr(error), False
            failures += not passed
            mode = "streamed" if streamed else "whole"
            print(f"{'ok' if passed else 'FAILED':7}{name:26}{mode:10}{outcome}", flush=True)
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", help="the server's address, without /v1")
    url, key = parser.parse_args().url.rstrip("/"), os.environ.get("GEMMA4_YOCO_API_KEY", "unused")
    os.environ.update(NO_UPLOADS, OPENAI_API_KEY=key, ANTHROPIC_API_KEY=key)
    os.environ.update(OPENAI_BASE_URL=f"{url}/v1", OPENAI_API_BASE=f"{url}/v1")
    os.environ.update(HOSTED_VLLM_API_BASE=f"{url}/v1", HOSTED_VLLM_API_KEY=key)
    os.environ.update(ANTHROPIC_BASE_URL=url, ANTHROPIC_API_BASE=url, ANTHROPIC_API_URL=url)
    request = urllib.request.Request(f"{url}/v1/models", headers={"x-api-key": key})
    with urllib.request.urlopen(request) as reply:
        model = json.load(reply)["data"][0]["id"]
    sys.exit(bool(asyncio.run(check(model))))


if __name__ == "__main__":
    main()
