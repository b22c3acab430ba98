import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from owl_ledger import ExpectedPayment
from owl_ledger.hosts.frameworks.langchain import OwlMiddleware
from owl_ledger.hosts.frameworks.langgraph import guarded_tool_node
from tests.support.builders import list_activity, list_payments
from tests.support.cli import invoke_cli
from tests.support.integrations import DUPLICATE, TRANSFER, inject_ledger_fault, list_amounts

THREAD_CONFIG = {"configurable": {"thread_id": "t1"}}


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


def make_tool_call_message(*arguments, first_id=0):
    calls = [{"name": "send_usdc", "args": item, "id": f"c{id}"} for id, item in enumerate(arguments, first_id)]
    return AIMessage("", tool_calls=calls, response_metadata={"model_provider": "mock", "model_name": "m1"})


@pytest.fixture
def send_usdc(wallet):
    @tool
    def send_usdc(to: str, amount: str) -> dict:
        """Send USDC."""
        return wallet.send(to, amount)

    return send_usdc


@pytest.fixture(params=["sync", "async"])
def graph_invoker(request):
    return lambda graph, graph_input: (
        graph.invoke(graph_input, THREAD_CONFIG)
        if request.param == "sync"
        else asyncio.run(graph.ainvoke(graph_input, THREAD_CONFIG))
    )


@pytest.fixture
def chat_runner(ledger, send_usdc, graph_invoker):
    def run_chat(*steps, middleware=()):
        script = iter([*(make_tool_call_message(step, first_id=id) for id, step in enumerate(steps)), "Done."])
        agent = create_agent(
            ScriptedModel(messages=script), [send_usdc], middleware=[*middleware, OwlMiddleware(ledger)]
        )
        messages = graph_invoker(agent, {"messages": [("user", "Pay the invoice")]})["messages"]
        return [item.content for item in messages if isinstance(item, ToolMessage)]

    return run_chat


def build_graph(node):
    return StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile(InMemorySaver())


def test_model_reads_the_denial(chat_runner, wallet):
    assert chat_runner(TRANSFER, TRANSFER)[1].startswith(DUPLICATE)
    assert len(wallet.charges) == 1 and list_amounts() == [("5", "confirmed")] and len(list_activity()) == 2
    context = list_payments()[0]["context"]
    assert (context["session_key"], context["user_request"], context["agent"]) == ("t1", "Pay the invoice", "mock/m1")


def test_retry_under_the_same_id_does_not_pay_again(chat_runner, wallet):
    (output,) = chat_runner({"to": "slow", "amount": "5"}, middleware=[ToolRetryMiddleware(initial_delay=0)])
    assert "outcome is unknown" in output
    assert len(wallet.charges) == 1 and list_amounts() == [("5", "unknown")]


def test_rejection_is_raised_and_may_be_tried_again(chat_runner):
    for _ in range(2):
        with pytest.raises(ValueError, match="insufficient funds"):
            chat_runner({"to": "nobody", "amount": "5"})
    assert list_amounts() == [("5", "failed")] * 2


def test_invalid_arguments_release_reservation(chat_runner, wallet):
    chat_runner({**TRANSFER, "amount": 5}, TRANSFER)
    assert len(wallet.charges) == 1 and list_amounts() == [("5", "confirmed")]


def test_concurrent_identical_calls_pay_once(ledger, send_usdc, wallet, graph_invoker):
    state = graph_invoker(
        build_graph(guarded_tool_node(ledger, [send_usdc])), {"messages": [make_tool_call_message(TRANSFER, TRANSFER)]}
    )
    assert sorted(item.status for item in state["messages"][1:]) == ["error", "success"]
    assert len(wallet.charges) == 1


def test_declared_tool_may_interrupt_before_paying(ledger, wallet, graph_invoker):
    @tool
    def send_usdc(to: str, amount: str, runtime: ToolRuntime) -> Command:
        """Send USDC, once the user agrees."""
        interrupt("Pay?")
        receipt = f"Sent {amount} USDC. Transaction hash: {wallet.send(to, amount)['tx_hash']}"
        return Command(update={"messages": [ToolMessage(receipt, tool_call_id=runtime.tool_call_id)]})

    graph = build_graph(guarded_tool_node(ledger, [send_usdc], asks_before_paying=["send_usdc"]))
    assert "__interrupt__" in graph_invoker(graph, {"messages": [make_tool_call_message(TRANSFER)]})
    graph_invoker(graph, Command(resume=True))
    assert len(wallet.charges) == 1 and list_amounts() == [("5", "confirmed")]
    assert list_activity()[-1]["status"] == "ok"


def test_corrupt_ledger_denies_a_payment_with_the_cause(chat_runner, wallet, home):
    with inject_ledger_fault(home, "corrupt"):
        assert "not a database" in chat_runner(TRANSFER)[0]
    assert wallet.charges == []


def test_interrupt_after_paying_does_not_pay_again(ledger, wallet, graph_invoker):
    @tool
    def send_usdc(to: str, amount: str) -> str:
        """Send USDC."""
        wallet.send(to, amount)
        return interrupt("The next payment has insufficient funds. Continue?")

    graph = build_graph(guarded_tool_node(ledger, [send_usdc]))
    graph_invoker(graph, {"messages": [make_tool_call_message(TRANSFER)]})
    assert "outcome is unknown" in graph_invoker(graph, Command(resume="yes"))["messages"][-1].content
    assert len(wallet.charges) == 1 and list_amounts() == [("5", "unknown")]


@pytest.mark.parametrize(
    ("answer", "new_limit", "charge_count"), [(True, "1", 1), (False, "1", 0), ("no", "1", 0), (False, "100", 0)]
)
def test_held_payment_interrupts_graph(ledger, send_usdc, wallet, graph_invoker, answer, new_limit, charge_count):
    invoke_cli("budget", "set", "1", "USDC", "--per", "day")
    model = ScriptedModel(messages=iter([make_tool_call_message(TRANSFER), "Done."]))
    middleware = [OwlMiddleware(ledger)]
    agent = create_agent(model, [send_usdc], middleware=middleware, checkpointer=InMemorySaver(), name="buyer")
    (suspension,) = graph_invoker(agent, {"messages": [("user", "Pay")]})["__interrupt__"]
    assert suspension.value["payments"] == [{"amount": "5", "currency": "USDC", "payee": TRANSFER["to"]}]
    assert wallet.charges == []
    invoke_cli("budget", "set", new_limit, "USDC", "--per", "day")
    assert graph_invoker(agent, Command(resume=answer))["messages"][-1].content == "Done."
    assert len(wallet.charges) == charge_count
    assert [record["context"]["agent"] for record in list_payments()] == ["buyer"] * charge_count


def test_answer_to_tool_question_does_not_approve_held_payment(ledger, wallet, graph_invoker):
    @tool
    def send_usdc(to: str, amount: str) -> dict:
        """Send USDC."""
        interrupt("Use the main wallet?")
        return wallet.send(to, amount)

    graph = build_graph(guarded_tool_node(ledger, [send_usdc], asks_before_paying=["send_usdc"]))
    graph_invoker(graph, {"messages": [make_tool_call_message(TRANSFER)]})
    invoke_cli("budget", "set", "1", "USDC", "--per", "day")
    assert "owl approve" in graph_invoker(graph, Command(resume=True))["messages"][-1].content
    assert wallet.charges == []


def test_held_payment_without_checkpointer_is_denied(chat_runner, wallet):
    invoke_cli("budget", "set", "1", "USDC", "--per", "day")
    assert chat_runner(TRANSFER)[0].startswith("Payment held") and wallet.charges == []


def test_declared_payment_and_invalid_arguments(ledger, send_usdc, wallet, graph_invoker):
    pays = {"send_usdc": lambda amount: ExpectedPayment(int(amount) * 2, "USD")}
    graph = build_graph(guarded_tool_node(ledger, [send_usdc], pays=pays))
    invoke_cli("budget", "set", "9", "USD", "--per", "day")
    state = graph_invoker(graph, {"messages": [make_tool_call_message(TRANSFER, TRANSFER | {"amount": "all"})]})
    over_budget, invalid = (message.content for message in state["messages"][1:])
    assert "10" in over_budget and "declaration failed" in invalid and wallet.charges == []
