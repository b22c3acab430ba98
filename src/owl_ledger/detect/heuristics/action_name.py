"""Tokenize an action's name: a tool and its operation, a command and its subcommands, or a request path."""

import re
from typing import Final

from owl_ledger.detect.action import Action
from owl_ledger.detect.heuristics.name_classifier import (
    FETCH_WORDS,
    METERED_WORDS,
    NameClassification,
    NameTokens,
    classify_name,
    is_plain_fetch,
    is_write_operation,
)
from owl_ledger.detect.parsing.fields import is_true
from owl_ledger.detect.parsing.http_requests import find_url
from owl_ledger.detect.parsing.identifiers import make_word_set, split_alphanumeric, split_identifier
lazy from owl_ledger.detect.shell.actions import has_build_name

# Arguments that select an operation. `_OVERRIDING_KEYS` apply even if the name's classification is certain.
_OPERATION_KEYS: Final = (
    "action", "operation", "op", "command", "method", "tool", "tool_name", "tool_slug", "action_name", "operation_id",
    "endpoint_name", "function_name", "function",
)  # fmt: skip
_OVERRIDING_KEYS: Final = _OPERATION_KEYS[:4]
_GATEWAY_WORDS: Final = make_word_set("api request rpc tool action")
_TRANSPORT_WORDS: Final = _GATEWAY_WORDS | FETCH_WORDS
_TRANSFER_VERBS: Final = make_word_set("send transfer withdraw wire")
# `send_payment_link` asks its recipient to pay.
_REQUEST_NOUNS: Final = make_word_set("link url request reminder notification receipt instructions qr")
_MUTATION_FIELD: Final = r"\s*mutation\b[^{]*\{\s*(?:\w+\s*:\s*)?(\w+)"
_CAP_KEYS: Final = make_word_set(
    "max_amount max_spend max_cost max_price max_payment max_sats max_usd max_usdc max_pay pay"
)


def classify_action_name(action: Action) -> tuple[NameTokens, NameClassification]:
    if action.form == "command":
        name = _tokenize_command(action)
    else:
        name = split_identifier(action.name) if action.form == "tool" else _tokenize_request(action)
        name = _append_operation(action, name)
    if is_true(action.fields.get("confirm")) and {"create", "payment"} <= set(name):
        name = tuple("confirm" if word == "create" else word for word in name)  # Created and confirmed in one step.
    elif is_true(action.fields.get("confirm")) and name[-2:] == ("payment", "intent") and len(name) <= 3:
        name = (*name[:-2], "confirm", *name[-2:])
    classification, origin = classify_name(name), split_alphanumeric(action.origin[:300])
    if action.form == "command" and has_build_name(action):
        return name, NameClassification("other", True)
    if classification.action_type not in ("pay", "swap") and _is_paid_fetch(action, name, origin):
        return name, NameClassification("request", True)
    if classification.action_type in ("other", "unclear") and "otp" in action.fields:
        return name, NameClassification("finish")  # A one-time code may authorize a pending payment.
    is_client = (
        action.form == "command" and classification.action_type == "other" and "fetch" in name and find_url(action)
    )
    return name, NameClassification("unclear") if is_client else classification


def find_payment_phrase(action: Action) -> NameClassification | None:
    """Classify a payment phrase at any position of the action's own name: `score_send_usdc`, `pay_invoice_report`."""
    name = _tokenize_request(action) if action.form == "request" else split_identifier(action.name)
    name += tuple(word for word in action.operands[:5] if word.isalpha() and word.islower())
    if action.form == "request" and name[:1] == ("get",):
        return None
    for start, word in enumerate(name[:8]):
        is_metadata = classify_name(name[start : start + 3]).action_type == "look" and _REQUEST_NOUNS.intersection(name)
        for phrase in () if is_metadata else (name[start:], name[start : start + 2]):
            classification = classify_name(phrase)
            is_transfer = classification.is_certain or classification.keyword == word in _TRANSFER_VERBS
            if classification.action_type == "pay" and is_transfer:
                return classification
    for index in range(min(len(name), 8)) if _REQUEST_NOUNS.isdisjoint(name) else ():
        classification = classify_name((*name[:index], *name[index + 1 :]))  # `make_test_payment`
        if classification.action_type == "pay" and classification.is_certain:
            return classification
    return None


def _is_paid_fetch(action: Action, name: NameTokens, origin: list[str]) -> bool:
    """Return whether the action has a URL and either a payment cap or a protocol name."""
    if action.form == "request":  # A hosted wallet that fetches the URL in its body.
        is_metered_path = not METERED_WORDS.isdisjoint(split_alphanumeric(action.name[-200:]))
        return (
            is_metered_path
            and action.name.startswith("POST ")
            and "url" in action.fields
            and is_plain_fetch(name[1:] if name[:1] == ("create",) else name)
        )
    if find_url(action) is None:
        return False
    has_payment_marker = not METERED_WORDS.isdisjoint((*name, *origin)) or not _CAP_KEYS.isdisjoint(action.fields)
    return has_payment_marker and is_plain_fetch(
        tuple(word for word in name if word not in ("get", "post", "download"))
    )


def _append_operation(action: Action, name: NameTokens) -> NameTokens:
    for node in (action.fields.get("action"), action.fields):
        verb = split_identifier(str(node.get("type") or node.get("transaction_type"))) if isinstance(node, dict) else ()
        is_transfer = (
            len(verb) < 4
            and classify_name(verb).keyword in _TRANSFER_VERBS
            and classify_name(verb).action_type == "pay"
        )
        if is_transfer and is_write_operation(name) and not classify_name(name).is_certain:
            return verb  # `{"action": {"type": "usdSend"}}`
    keys = [key for key in action.fields if key in _OPERATION_KEYS or key.endswith(("_operation_id", "_tool_name"))]
    keys = [key for key in keys if isinstance(action.fields[key], str)]
    if not keys:
        return name
    key = next((key for key in _OPERATION_KEYS if key in keys), keys[0])
    operation = split_identifier(action.fields[key])
    if not 0 < len(operation) < 8 or (key == "method" and any(field.endswith("url") for field in action.fields)):
        return name
    classification = classify_name(name)
    is_gateway = not _GATEWAY_WORDS.isdisjoint(name) and is_plain_fetch(tuple(word for word in name if word != "write"))
    if not is_gateway and (
        classification.action_type in ("other", "look") or (classification.is_certain and key not in _OVERRIDING_KEYS)
    ):
        return name
    subject = split_identifier(str(action.fields.get("service") or action.fields.get("resource") or ""))
    nouns = tuple(
        word
        for word in name
        if classify_name((word,)).action_type in ("unclear", "pay") and word not in _TRANSPORT_WORDS
    )
    combined = (*nouns[:1], *operation, *subject) if is_gateway else (*operation, *subject, *nouns)
    return name if classify_name(combined).action_type == "unclear" else combined


def _tokenize_command(action: Action) -> NameTokens:
    program_tokens = split_identifier(action.name.rpartition(".")[0] or action.name)
    verbs = [word for word in action.operands[:5] if len(word) < 50 and _is_subcommand(word)]
    verbs = verbs if verbs[:1] == list(action.operands[:1]) or "0x" not in action.operands[0] else []
    subcommands = tuple(word for verb in verbs for word in split_compound_word(verb))
    if classify_name(subcommands).action_type == "unclear":
        return (*program_tokens, *subcommands)
    first, program = classify_name(subcommands[:1]), classify_name(program_tokens)
    if program.is_certain and first.action_type == "unclear":
        return program_tokens  # The operands are a payee or a memo: `pay.sh alice invoice`.
    is_payment_script = "." in action.name and program.is_certain and program.action_type == "pay"
    if is_payment_script and first.action_type in ("finish", "other") and not first.is_certain:
        return program_tokens  # A generic verb or a noun does not exempt it: `pay.py run`.
    # A subcommand overrides the program name: `pay-cli balance`.
    return (
        *(word for word in program_tokens if classify_name((word,)).action_type == "unclear" or word == "payment"),
        *subcommands,
    )


def _is_subcommand(word: str) -> bool:
    return word[:1].isalpha() and all(letter.isalnum() or letter in "-_:" for letter in word)


def split_compound_word(word: str) -> NameTokens:
    """Split the leading verb from `sendtoaddress` or `listpayments`."""
    if word == "payto":
        return "pay", "to"
    verb = next((verb for verb in ("send", "list", "get", "decode", "track", "create") if word.startswith(verb)), None)
    return (
        (verb, *word[len(verb) :].replace("to", "to ", word.startswith("sendto")).split())
        if verb and word.isalpha() and word.islower() and word != verb
        else split_identifier(word)
    )


def _tokenize_request(action: Action) -> NameTokens:
    method, _, path = re.sub(r":(?=[A-Za-z]+$)", "/", action.name).partition(" ")  # `domains/a.example:renew`
    if isinstance(query := action.fields.get("query"), str) and (mutation := re.match(_MUTATION_FIELD, query[:2000])):
        return split_identifier(mutation[1])
    path = path.removesuffix(".json")
    parts = [part for part in path[-500:].split("/") if part.replace("-", "").replace("_", "").isalpha()]
    if method not in ("POST", "PUT") or "webhook" in "/".join(path.split("/")[-2:]):
        return ("get", *split_identifier(" ".join(parts[-3:])))
    if not parts or not path.endswith(parts[-1]):
        return ("update",) if method == "POST" and len(path.rpartition("/")[2]) > 3 else ("create", *parts[-1:])
    if parts[-3:-2] in (["buy"], ["sell"]) or parts[-2:-1] in (["buy"], ["sell"]):  # `/sell/market/btcusd`
        return split_identifier(" ".join(parts[-3:]))
    last = split_compound_word(parts[-1])
    if (last[-1].endswith("s") and last[0] != "send") or last[-1] in ("payment", "transaction"):
        return ("create", *last)
    return (*last, *split_identifier(" ".join(parts[-2:-1])))
