"""LangChain: middleware for `create_agent`."""

from typing import Any

from langchain.agents.middleware import AgentMiddleware

from owl_ledger.hosts.frameworks.langgraph import ToolGuard


class OwlMiddleware(ToolGuard, AgentMiddleware[Any, Any]):
    """Put it last in the middleware list, so that it sees each attempt of a middleware that retries."""

    has_task_per_call = True
