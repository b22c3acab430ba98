"""Sessions, declarations, prompts and approval questions, shared by every framework's guard."""

import os
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Final, TypedDict, Unpack

from owl_ledger.client.declaration import Declaration, evaluate_declaration
from owl_ledger.client.guarded_call import GuardedCall, SessionSource, assign_session
from owl_ledger.client.ledger import Ledger, get_client
from owl_ledger.ledger.events import compute_call_key
from owl_ledger.model.call import Call, Decision
from owl_ledger.model.errors import LedgerError, PaymentBlocked
from owl_ledger.model.json_codec import JsonObject, decode_call_json, encode_json
from owl_ledger.model.payment import CallAnalysis
from owl_ledger.store.files import write_atomically

# The framework's approval step. It receives the question and whether it is new, and either suspends the run by
# raising or returns the user's answer.
type ApprovalStep = Callable[[JsonObject, bool], bool]

_MAX_CACHED_SESSIONS: Final = 1000
_QUESTION_DIRECTORY: Final = "questions"
_QUESTION_RETENTION_SECONDS: Final = 30 * 24 * 3600
_SUSPENDED_RESULT: Final = "The call is suspended until the user answers."
_REJECTED_REASON: Final = "Payment blocked: the user did not approve it. Do not retry."


class GuardOptions(TypedDict, total=False, closed=True):
    session: SessionSource
    agent_name: str  # Overrides the framework's name for the agent.
    pays: Mapping[str, Declaration]  # By tool name.
    tags: Mapping[str, str]
    asks_before_paying: Collection[str]  # Names of tools that never pay before they suspend the run.
    ask: bool  # False returns a held payment to the model as a denial, and never suspends the run.


class FrameworkAdapter:
    def __init__(self, ledger: Ledger, **options: Unpack[GuardOptions]) -> None:
        if unknown_names := options.keys() - GuardOptions.__optional_keys__:
            raise TypeError(f"Unknown options: {', '.join(sorted(unknown_names))}.")
        if not isinstance(options.get("pays", {}), Mapping) or isinstance(options.get("asks_before_paying"), str):
            raise TypeError("pays must map tool names to declarations, and asks_before_paying must list tool names.")
        self._client, self._options = get_client(ledger), options
        self._get_last_request: Callable[[str], list[str]] = lru_cache(_MAX_CACHED_SESSIONS)(lambda _: [""])

    def start_call(self, call: Call, user_request: str = "", approval_step: ApprovalStep | None = None) -> GuardedCall:
        """Check and reserve `call`, or raise PaymentBlocked. An "ask" verdict goes to `approval_step`."""
        approval_step = approval_step if self._options.get("ask", True) else None
        call, analysis = self._prepare_call(call._replace(can_ask=approval_step is not None), user_request)
        if approval_step is None:
            return GuardedCall(self._client, call, analysis)
        # A saved question is replayed first, so that a "no" holds even if the budget would now allow the call.
        path = self._get_question_path(call, analysis)
        saved_text = self._client.context.home.read_text(path)
        approved_question = decode_call_json(saved_text) if saved_text else None
        if approved_question and not approval_step(approved_question, False):
            _delete_file(path)
            raise PaymentBlocked(_REJECTED_REASON, approved_question["id"])
        guarded_call = GuardedCall(self._client, call, analysis)
        if approved_question:
            guarded_call.on_result = lambda: _delete_file(path)
        if guarded_call.decision.verdict == "allow":
            return guarded_call
        question = _build_question(call, analysis, guarded_call.decision)
        if approved_question and all(approved_question[key] == question[key] for key in ("id", "payments")):
            return guarded_call
        guarded_call.cancel_reservation(_SUSPENDED_RESULT)
        if not approved_question and self._save_question(path, question):
            approval_step(question, True)  # If it returns, its answer was to another question.
        _delete_file(path)
        raise PaymentBlocked(guarded_call.decision.reason, guarded_call.decision.id)

    def save_question_if_held(self, call: Call, user_request: str) -> bool:
        """For a framework that decides to suspend before the tool starts. Return whether `call` needs approval."""
        if not self._options.get("ask", True):
            return False
        with suppress(LedgerError):  # `start_call` reports the error.
            call, analysis = self._prepare_call(call._replace(can_ask=True), user_request)
            if analysis.intent and (decision := self._client.preview_call(call, analysis)).verdict == "ask":
                question = _build_question(call, analysis, decision)
                return self._save_question(self._get_question_path(call, analysis), question)
        return False

    def record_suspension(self, guarded_call: GuardedCall, tool: str) -> None:
        """The tool suspended the run, and will restart. Only a declaration shows that it has not paid."""
        if tool in self._options.get("asks_before_paying", ()):
            guarded_call.cancel_reservation(_SUSPENDED_RESULT)
        else:
            guarded_call.record_unknown_outcome()

    def _prepare_call(self, call: Call, user_request: str) -> tuple[Call, CallAnalysis]:
        options = self._options
        call = assign_session(call, options.get("session", ""))
        call = call._replace(agent=options.get("agent_name") or call.agent, tags=dict(options.get("tags", {})) or None)
        last_request = self._get_last_request(call.session)
        if user_request and user_request != last_request[0]:
            last_request[0] = user_request
            self._client.prompt(call.session, user_request)
        declarations = options.get("pays", {})
        declaration = declarations.get(call.tool, declarations.get(call.tool.partition("__")[2]))
        if declaration is None:
            return self._client.analyze_call(call)
        try:
            return self._client.analyze_call(call._replace(pays=evaluate_declaration(declaration, call.args)))
        except Exception as error:  # The model chose the arguments, so it must be able to correct them.
            cause = f"{type(error).__name__}: {error}"
            raise PaymentBlocked(f"Payment blocked: its declaration failed on these arguments. {cause}") from error

    def _get_question_path(self, call: Call, analysis: CallAnalysis) -> str:
        # An implicit session may differ in the process that resumes the run.
        call = call._replace(session="") if call.is_session_implicit else call
        return self._client.context.home.get_path(_QUESTION_DIRECTORY, compute_call_key("", call, analysis.fingerprint))

    def _save_question(self, path: str, question: JsonObject) -> bool:
        with suppress(OSError, LedgerError):
            for entry in os.scandir(self._client.context.home.create_directory(_QUESTION_DIRECTORY)):
                if entry.stat().st_mtime < time.time() - _QUESTION_RETENTION_SECONDS:
                    _delete_file(entry.path)
            write_atomically(path, encode_json(question).encode())
            return True
        return False


def _build_question(call: Call, analysis: CallAnalysis, decision: Decision) -> JsonObject:
    payments = [
        {"amount": None if leg.amount is None else str(leg.amount), "currency": leg.currency, "payee": leg.payee}
        for leg in (analysis.intent.expected if analysis.intent else ())
    ]
    return {
        "type": "owl_payment",
        "id": decision.id,
        "tool": call.tool,
        "reason": decision.reason,
        "payments": payments,
    }


def _delete_file(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
