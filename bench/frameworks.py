"""The time that each framework's guard adds to one ordinary tool call, with small and large arguments and results."""

import asyncio
import json
import tempfile

from agents import Agent as OpenAiAgent
from agents import function_tool
from agents.tool_context import ToolContext
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic_ai import Agent as PydanticAgent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from bench.timing import format_duration, measure_medians, report_row
from owl_ledger import Ledger
from owl_ledger.hosts.frameworks.langgraph import guarded_tool_node
from owl_ledger.hosts.frameworks.openai_agents import guard_agent
from owl_ledger.hosts.frameworks.pydantic_ai import OwlCapability

SIZES = {"100 B": 100, "100 kB": 100_000}
_call_ids = map(str, range(10**9))


async def search_docs(query: str) -> str:
    """Search the documentation."""
    return query


def create_langgraph_runner(ledger, text):
    node = guarded_tool_node(ledger, [tool(search_docs)]) if ledger else ToolNode([tool(search_docs)])
    graph = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile()

    def run_graph():
        calls = [{"name": "search_docs", "args": {"query": text}, "id": next(_call_ids)}]
        return graph.ainvoke({"messages": [HumanMessage("Find it"), AIMessage("", tool_calls=calls)]})

    return run_graph


def create_pydantic_runner(ledger, text):
    async def generate_response(messages, info):
        return ModelResponse([ToolCallPart("search_docs", {"query": text}) if len(messages) == 1 else TextPart("Done")])

    capabilities = [OwlCapability(ledger, session="bench")] if ledger else []
    agent = PydanticAgent(
        FunctionModel(generate_response), name="bench", tools=[search_docs], capabilities=capabilities
    )
    return lambda: agent.run("Find it")


def create_openai_runner(ledger, text):
    """Invokes the tool without the SDK's run loop, so it omits the guard's check of each model response."""
    agent, arguments = OpenAiAgent("bench", tools=[function_tool(search_docs)]), json.dumps({"query": text})
    (function,) = (guard_agent(ledger, agent) if ledger else agent).tools

    def invoke_tool():
        context = ToolContext(None, tool_name=function.name, tool_call_id=next(_call_ids), tool_arguments=arguments)
        return function.on_invoke_tool(context, arguments)

    return invoke_tool


RUNNERS = {
    "LangGraph": create_langgraph_runner,
    "Pydantic AI": create_pydantic_runner,
    "OpenAI Agents": create_openai_runner,
}


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, Ledger(directory) as ledger, asyncio.Runner() as loop:
        for framework, create_runner in RUNNERS.items():
            for label, size in SIZES.items():
                text = ("Owls hunt at night, and 12 of them nest in the old barn. " * size)[:size]
                runners = {"guarded": create_runner(ledger, text), "plain": create_runner(None, text)}
                seconds = measure_medians(
                    {name: lambda run=run: loop.run(run()) for name, run in runners.items()}, 9, 5
                )
                added = format_duration(seconds["guarded"] - seconds["plain"])
                report_row(f"{framework}, {label}", f"+{added}", f"unguarded: {format_duration(seconds['plain'])}")


if __name__ == "__main__":
    main()
