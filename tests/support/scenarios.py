"""A ledger with default settings, driven through its public interfaces. No command in a tool call is executed."""

import hashlib
import itertools
import json

from owl_ledger import Call, Ledger, Result
from tests.support.cli import invoke_cli

PAYEE = "0x" + "5b" * 20
SHELL_TIMEOUT = "Exit code 1\nError: request timed out"


def make_hash(seed):
    return "0x" + hashlib.sha256(str(seed).encode()).hexdigest()


def make_transfer(amount="5", to=PAYEE, **extra_arguments):
    return "send_usdc", {"to": to, "amount": amount, "token": "USDC", "chain": "base", **extra_arguments}


def make_shell_call(command):
    return "Bash", {"command": command}


def make_receipt(seed):
    return {"status": "confirmed", "tx_hash": make_hash(seed)}


class Scenario:
    def __init__(self):
        self.ledger = Ledger()
        self._call_ids = map(str, itertools.count(1))

    def run_owl(self, *arguments):
        result = invoke_cli(*arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    def set_budget(self, limit, *options):
        self.run_owl("budget", "set", limit, "USD", "--per", "day", "--rate", "USDC=1", *options)

    def list_payments(self):
        return json.loads(self.run_owl("spend", "export", "-f", "json"))

    def call_tool(self, call, result, session="s1", is_error=False, **call_fields):
        """Report the call and, if it is allowed, its result. Return the decision."""
        call = Call(*call, session, next(self._call_ids), **call_fields)
        decision = self.ledger.before(call)
        if decision.verdict == "allow":
            self.ledger.after(call, Result(result, is_error))
        return decision

    def is_allowed(self, call, session="s1", **call_fields):
        return self.ledger.before(Call(*call, session, next(self._call_ids), **call_fields)).verdict == "allow"

    def assert_retry_blocked(self, call, result, retry=None, is_error=False, retry_session="s1"):
        assert self.call_tool(call, result, is_error=is_error).verdict == "allow"
        assert not self.is_allowed(retry or call, retry_session)
