"""Find the words that name an action's operation, wherever the call puts them."""

from typing import Final, NamedTuple

from owl_ledger.detect.action import Action
from owl_ledger.detect.heuristics.action_name import split_compound_word
from owl_ledger.detect.heuristics.name_classifier import NameTokens, has_action_verb, is_mutation, weigh_payment_words
from owl_ledger.detect.parsing.fields import is_true, walk_objects
from owl_ledger.detect.parsing.http_requests import is_loopback_host
from owl_ledger.detect.parsing.identifiers import make_word_set, split_identifier

# Arguments that select the operation of a single-endpoint gateway, or the kind of a generic resource.
_OPERATION_KEYS: Final = ("action", "operation", "cmd", "command", "command_id", "transaction_type", "type", "kind")
_GET_VERBS: Final = make_word_set(
    "withdraw topup recharge purchase buy sell register renew"
)  # Some older APIs pay on GET.
_PREPARATION_NOUNS: Final = make_word_set("quote quotes quotations webhook webhooks links plans budgets alerts prices")
_FILE_SUFFIXES: Final = make_word_set("json xml php do aspx py js mjs ts sh")
_COMMIT_SWITCHES: Final = ("buy", "pay", "purchase")  # `--buy`, `buy_label: true`


def split_request_segments(action: Action) -> list[NameTokens]:
    """Return the tokens of each path segment that is not an id or a version, then those of an RPC method."""
    segments = action.name[-500:].partition(" ")[2].split("/")
    segments[-1:] = segments[-1].split(":")  # `a.example:renew`. An earlier colon is part of an id.
    if "jsonrpc" in action.fields:
        segments.append(str(action.fields.get("method"))[-100:].rpartition("/")[2])
    return _split_segments(segments)


def _split_segments(segments: list[str]) -> list[NameTokens]:
    tokens = (
        tuple(word for word in split_compound_word(segment) if word not in _FILE_SUFFIXES) for segment in segments
    )
    return [words for words in tokens if words and all(map(str.isalpha, words))]


class Operation(NamedTuple):
    words: NameTokens
    weight: int  # As `weigh_payment_words` returns it.


def find_operation(action: Action, name: NameTokens) -> Operation | None:
    """Return None if the action reads, prepares or edits something, or only creates a record."""
    if action.form == "tool" and name[:1] in (("get",), ("list",), ("search",)):
        return None
    nodes = walk_objects([action.fields])[:4]
    values = (node[key] for _, node in nodes for key in _OPERATION_KEYS if isinstance(node.get(key), str))
    selected = tuple(word for value in values if len(value) < 40 for word in split_identifier(value))
    # A gateway to other tools, or MCP's `tools/call`.
    tool = next((node["name"] for _, node in nodes if "arguments" in node and isinstance(node.get("name"), str)), None)
    query = str(action.fields.get("query")).lstrip()
    if action.form == "request" and query.startswith(("query", "{")):  # A GraphQL read.
        return None
    switches = (key.partition("_")[0] for key, value in action.fields.items() if is_true(value))
    commits = tuple(word for word in switches if word in _COMMIT_SWITCHES)
    has_selector = action.form != "tool" or "action" in action.fields or "operation" in action.fields
    context: NameTokens = ()
    if tool:
        name = split_identifier(tool)
    elif action.form == "request" and not query.startswith("mutation"):
        *parents, last = split_request_segments(action)[-4:] or [()]
        context = sum(parents, ())
        is_preparation = not _PREPARATION_NOUNS.isdisjoint(context) and not has_action_verb(last)  # `/quotes/lightning`
        if is_loopback_host(action.origin) or is_preparation or not _is_write_request(action, last, selected):
            return None
        # A verb's object is the segment before it: `/invoices/7/send`.
        name = (
            ("post", *last, *parents[-1]) if parents and len(last) == 1 and has_action_verb(last) else ("create", *last)
        )
    elif action.form == "command":
        name = _tokenize_command(action, name)
    if any(key.startswith(("merchant_name", "merchant_url", "payee")) or key == "merchant" for key in action.fields):
        name = tuple("create" if word == "request" else word for word in name)  # It asks the owner for approval.
    name = (*commits, *name) if name else name
    if not is_mutation(name) or (has_selector and not is_mutation((*selected, "pay"))):
        return None
    # `/orders/7/send_to_production`
    is_step = context[-1:] in (("orders",), ("payouts",)) and has_action_verb(name[1:2])
    weights = (
        2 * is_step,
        weigh_payment_words(name),
        weigh_payment_words((*selected, "create")),
        min(weigh_payment_words((*context, "create")), 1),
    )
    return Operation((*name, *selected), max(weights))


def _is_write_request(action: Action, last: NameTokens, selected: NameTokens) -> bool:
    method = action.name.partition(" ")[0]
    if method == "GET":
        return bool(action.fields) and not _GET_VERBS.isdisjoint((*last, *selected))
    # A path that ends with an id edits that resource, unless the segment before it is a verb: `/pay/inv_1`.
    has_trailing_id = not _split_segments(action.name[-200:].replace(":", "/").split("/")[-1:])
    is_edit = has_trailing_id and (method == "PATCH" or "".join(last).endswith("s")) and "amount" not in action.fields
    return method in ("POST", "PUT", "PATCH") and not is_edit and not (method == "PATCH" and has_trailing_id)


def _tokenize_command(action: Action, name: NameTokens) -> NameTokens:
    """A script without a subcommand is usually code under development. `api post /v1/payouts` is a request."""
    if "." in action.name and not (action.operands and action.operands[0].replace("-", "").isalpha()):
        return ()
    paths = [word for word in action.operands[:4] if word.startswith("/")]
    if paths and "post" in map(str.lower, action.operands[:3]):
        return ("create", *sum(_split_segments(paths[0].split("/"))[-1:], ()))
    return name
