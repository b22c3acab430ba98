import subprocess
import sys

FRAMEWORK_MODULES = {"mcp", "stripe", "langchain", "langgraph", "agents", "pydantic", "pydantic_ai", "x402"}


def test_library_the_proxy_and_the_help_load_no_framework():
    code = """
import sys, owl_ledger.hosts.frameworks, owl_ledger.hosts.mcp.proxy, owl_ledger.cli.mcp, owl_ledger.cli.demo
owl_ledger.Ledger().guard(lambda: 1)()
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "owl_ledger.client.ledger" in loaded and FRAMEWORK_MODULES.isdisjoint(loaded)
