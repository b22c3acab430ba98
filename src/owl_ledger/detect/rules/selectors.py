"""Evaluate a rule's selectors: `call.amount`, `result.payment.id`, `text:Signature: (\\w+)`, or a constant."""

import re
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

lazy import re2

from owl_ledger.detect.action import Action
from owl_ledger.detect.parsing.fields import format_scalar, select_values
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.parsing.references import find_output_hash
from owl_ledger.detect.protocols import evm, lightning
from owl_ledger.detect.rules.schema import Conditions, Rule, Selectors
from owl_ledger.model.json_codec import Json, JsonObject, encode_json

CALL_ROOTS: Final = ("call", "leg", "header", "env", "flags", "unread", "origin", "invoice", "calldata")
RESULT_ROOTS: Final = ("result", "last", "text", "exit", "http", "log", "found")
_BODY_KEYS: Final = ("body", "data", "json", "response", "content")


def match_regex(rule: Rule, pattern: str, text: str, *, is_full: bool = True) -> re.Match[str] | None:
    """Every pattern is valid RE2. The built-in ones run on `re`, which a hook has already imported."""
    engine: Any = re
    if rule.is_user_rule:
        engine, text = re2, text.encode(errors="replace").decode()
    match: re.Match[str] | None = (engine.fullmatch if is_full else engine.search)(pattern, text)
    return match


def split_amount_selector(entry: str) -> tuple[list[str], str, str]:
    """Split `call.count * call.price in minor` into its terms, its operator and its unit."""
    expression, _, unit = entry.rpartition(" in ")
    if not (expression and unit.isalpha()):
        expression, unit = entry, "major"
    operator = "*" if " * " in expression else "+"
    return [expression] if expression.startswith("text:") else expression.split(f" {operator} "), operator, unit


class RuleContext(NamedTuple):
    rule: Rule
    action: Action
    fields: JsonObject  # The call's fields, and the named groups of the rule's pattern.
    leg: Json = None
    output: Output | None = None

    def select_values(self, selector: str) -> Iterator[Json]:
        if selector.startswith("text:"):
            match = self.output and match_regex(self.rule, selector[5:], self.output.text, is_full=False)
            return iter([match[match.re.groups and 1]] if match else ())
        root, _, path = selector.partition(".")
        if root not in CALL_ROOTS and root not in RESULT_ROOTS:
            return iter((selector.removeprefix("="),))
        tree = self._resolve_call_root(root) if root in CALL_ROOTS else self._resolve_result_root(root)
        return select_values(tree, path) if path else iter(() if tree is None else (tree,))

    def _resolve_call_root(self, root: str) -> Json:
        match root:
            case "call":
                return self.fields
            case "leg":
                return self.leg
            case "header":
                return dict(self.action.headers)
            case "env":
                return {name.lower(): value for name, value in self.action.env.items()}
            case "flags":
                return " ".join(name for name, value in self.fields.items() if value == "true")
            case "unread":
                return list(self.action.unparsed_bodies) or None
            case "origin":
                return self.action.origin or None
            case "invoice":
                invoice = lightning.find_invoice(encode_json([self.fields, self.action.operands]))
                return invoice and invoice._asdict()
        transfer = evm.decode_transfer_calldata(self.fields.get("data"))
        return transfer and transfer._asdict()

    def _resolve_result_root(self, root: str) -> Json:
        if (output := self.output) is None:
            return None
        match root:
            case "result":
                # A fetch tool wraps the response: {"status": 200, "body": …}.
                bodies = (body for key in _BODY_KEYS for body in select_values(output.documents, key))
                is_wrapped = self.action.form == "request" and not self.action.words
                trees = [*bodies, *output.trees] if is_wrapped else output.trees
                return [item for tree in trees for item in (tree if isinstance(tree, list) else (tree,))]
            case "last":
                return output.documents[-1] if output.documents else None
            case "text":
                return output.text
            case "exit":
                return output.exit_code or int(output.is_error)
            case "http":
                return output.http_status
            case "found":
                return {"hash": find_output_hash(output), "payment_hash": lightning.compute_payment_hash(output.text)}
        return [transfer._asdict() for transfer in evm.decode_transfer_logs(output.nodes)]

    def select_text(self, selectors: Selectors) -> str | None:
        values = (value for selector in selectors for value in self.select_values(selector))
        return next(filter(None, map(format_scalar, values)), None)

    def is_satisfied(self, selector: str, pattern: str) -> bool:
        """`pattern` must occur in `text`, or match any other value in full. An empty one only requires a value."""
        if selector == "text":
            return self.output is not None and bool(match_regex(self.rule, pattern, self.output.text, is_full=False))
        return any(
            not pattern or match_regex(self.rule, f"(?s){pattern}", format_scalar(value) or encode_json(value))
            for value in self.select_values(selector)
        )

    def is_any_satisfied(self, conditions: Conditions) -> bool:
        return any(self.is_satisfied(*condition) for condition in conditions)
