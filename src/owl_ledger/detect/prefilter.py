"""Dismiss a call that cannot pay, without loading a parser, a rule file or a pattern."""

from functools import lru_cache
from typing import Final, Literal

from owl_ledger.detect.parsing.envelope import Envelope
from owl_ledger.detect.parsing.identifiers import (
    contains_any,
    make_word_set,
    split_alphanumeric,
    split_identifier,
    split_tool_name,
)
from owl_ledger.detect.rules.loader import find_providers_by_keywords
from owl_ledger.detect.shell.command import is_read_only
from owl_ledger.model.call import Call
lazy from owl_ledger.detect.heuristics.name_classifier import classify_name, is_mutation, weigh_payment_words
lazy from owl_ledger.detect.tool_info import is_described_as_paying

# content: returns file, page or model text. named: its name may indicate a payment. mutation: its arguments may.
ToolKind = Literal["content", "plain", "mutation", "named"]

_CONTENT_TOOLS: Final = make_word_set(
    """read write edit multiedit notebookedit glob grep ls task agent todowrite webfetch websearch skill toolsearch
    bashoutput taskoutput taskcreate taskupdate process apply_patch read_file write_file replace web_search
    write_stdin think wait read_background_output sessions_spawn patch find list"""
)
_PAYMENT_SUBSTRINGS: Final = (
    "pay", "paid", "send", "transfer", "swap", "buy", "purchase", "402", "amount", "withdraw", "--max-",
    "phonenumber", "order", "lnbc", "lntb", "cents",
)  # fmt: skip
_PAYMENT_KEYWORDS: Final = make_word_set(
    """charge charges capture refund refunds order orders transaction transactions tx trade bridge sell donate donation
    tip zap wire remit disburse spend book topup recharge deposit stake settle renew subscribe reimburse airdrop bid bet
    fund broadcast cashout melt checkout allowance spender mcporter side cards checks domain domains topups bookings
    repay redemptions disbursements quotes checkouts deliveries rides labels rewards gift giftcard giftcards voucher
    vouchers airtime positions bets wager conversions remittances disbursement reservations booking credits wires redeem
    recharges registrations renewals trades card mutation rent hire invest price years sku quantity offering offerid
    quoteid offer quote signedtransaction signed blob bonus bonuses direction funding debit debits credit reversal
    reversals reorder sponsor pix ach sepa valor monto payrun offramp liquidity qty leverage budget usd usdc sats bounty
    escrow amt top postcards letters payroll payrolls"""
)
# Arguments that may make a request or select an operation, and substrings of those that may hold an amount.
_MARKER_ARGUMENTS: Final = make_word_set("_meta headers url endpoint uri method action operation tool_slug tool_name")
_CATEGORY_WORDS: Final = make_word_set(
    """card cards domain domains label labels delivery deliveries ride number numbers position positions gift giftcard
    voucher reward rewards airtime wager reservation invest payroll payrun postcard letter long short"""
)
_MESSAGE_NOUNS: Final = make_word_set("email mail message sms human")
_MARKER_SUBSTRINGS: Final = ("amount", "value", "param", "arg", "spend", "side")
_MUTATION_SUBSTRINGS: Final = (
    *_MARKER_SUBSTRINGS, "amt", "pay", "domain", "transaction", "symbol", "card", "cent", "usd", "sats", "price",
    "cost", "total", "budget", "deposit", "quot", "offer", "rate", "fare", "prebook", "year", "quantity", "size",
    "recipient", "address", "signed", "raw", "invoice", "request", "body", "limit",
)  # fmt: skip
COMMAND_ARGUMENTS: Final = ("command", "cmd", "chars", "data", "text", "literal", "keys")
_TERMINAL_INPUT_TOOLS: Final = ("process", "stdin", "send_keys", "send_input", "terminal")
_LEDGER_TOOLS: Final = (
    *(f"owl_ledger_{name}" for name in ("clear", "export", "query", "stats")),
    *(f"owl_spend_{name}" for name in ("budget", "list", "log", "summary", "verify")),
)
_DENIAL_PREFIXES: Final = (
    "Duplicate payment blocked", "Payment blocked:", "Payment held for the owner", "This payment needs the owner's",
    "Call blocked:", "The owner has rejected this payment",
)  # fmt: skip

# Results are searched in lower case, with digits mapped to 0 and no punctuation: `"Amount": 12` is `amount00`.
_NORMALIZATION_TABLE: Final = bytes.maketrans(
    b"123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ", b"000000000abcdefghijklmnopqrstuvwxyz"
)
_DELETED_BYTES: Final = b" \t\n\"'\\:=_-*`{}"
_COMPLETION_MARKERS: Final = (
    b"confirmed", b"paid", b"sent", b"succe", b"transferred", b"complete", b"settled", b"charged", b"hash", b"txid",
    b"signature", b"refunded", b"mined",
)  # fmt: skip
_AMOUNT_MARKERS: Final = (
    b"amount0", b"amountvalue0", b"$0", b"0usd", b"usd0", b"0eth", b"0sol", b"0btc", b"0sat", b"0eur", b"0gbp",
    b"\xe2\x82", b"\xc2\xa30", b"paid0", b"sent0", b"transferred0", b"charged0", b"paymentof0", b"cents0", b"sats0",
    b"txhash0", b"transactionhash", b"txsignature", b"paymentsent", b"paymentconfirmed", b"paymentsucce",
    b"paymentmade", b"total0",
)  # fmt: skip


def is_ledger_tool(tool: str) -> bool:
    return tool.endswith(_LEDGER_TOOLS)


def is_ledger_denial(text: str) -> bool:
    """Return whether `text` is one of this ledger's denials, after at most a host's one-line prefix."""
    if len(text) >= 2000 or text[:1] in "{[":
        return False
    start = min((index for prefix in _DENIAL_PREFIXES if (index := text.find(prefix, 0, 300)) >= 0), default=None)
    if start is None or not contains_any(text[start:], ("he owner", " in this session")):
        return False
    return not any(map(_normalize_result(text[:start]).__contains__, _COMPLETION_MARKERS))


def find_embedded_text(call: Call) -> tuple[str, str] | None:
    """Return the key and text of an argument that a tool other than a shell may run as a command line or as code."""
    if not isinstance(call.args, dict):
        return None
    is_terminal = call.tool.lower().endswith(_TERMINAL_INPUT_TOOLS)
    for key in (*(COMMAND_ARGUMENTS if is_terminal else COMMAND_ARGUMENTS[:2]), "code", "script"):
        if isinstance(text := call.args.get(key), str) and " " in text:
            return key, text
    return None


@lru_cache(maxsize=1024)
def classify_tool(tool: str) -> ToolKind:
    if tool.lower() in _CONTENT_TOOLS or is_ledger_tool(tool):
        return "content"
    name = split_identifier(split_tool_name(tool)[1])
    words = {*name, *split_alphanumeric(tool[:1000])}
    if not _MESSAGE_NOUNS.isdisjoint(name):
        words -= {"send", "transfer"}  # Alone, these select only wallet rules, which cannot match `send_email`.
    is_named = classify_name(name).action_type not in ("other", "unclear") or not _CATEGORY_WORDS.isdisjoint(name)
    if is_named or find_providers_by_keywords(words):
        return "named"
    return "plain" if not is_mutation(name) else "named" if weigh_payment_words(name) else "mutation"


def can_call_pay(call: Call, line: str | None) -> bool:
    """`line` is the call's command line, if it has one."""
    if line is not None:
        return _can_line_pay(line)
    kind, args = classify_tool(call.tool), call.args
    if kind == "named" or (call.tool_info and kind != "content" and is_described_as_paying(call.tool_info)):
        return True
    if not isinstance(args, dict) or is_ledger_tool(call.tool):
        return False
    if (embedded := find_embedded_text(call)) and _can_line_pay(embedded[1]):
        return True
    if kind == "content":
        return "amount" in args
    substrings = _MUTATION_SUBSTRINGS if kind == "mutation" else _MARKER_SUBSTRINGS
    return not _MARKER_ARGUMENTS.isdisjoint(args) or contains_any(" ".join(args).lower(), substrings)


def _can_line_pay(line: str) -> bool:
    if is_read_only(line):
        return False
    lower = line.lower()
    if contains_any(lower, _PAYMENT_SUBSTRINGS):
        return True
    words = set(split_alphanumeric(lower))
    return not _PAYMENT_KEYWORDS.isdisjoint(words) or bool(find_providers_by_keywords(words))


def can_result_show_payment(call: Call, line: str | None, envelope: Envelope, *, may_pay: bool) -> bool:
    """Return whether the result of a call without an intent may report its own payment or a looked-up one.

    `may_pay` is whether the call itself passed the prefilter.
    """
    if is_read_only(line) if line is not None else classify_tool(call.tool) == "content":
        return False
    if envelope.meta or may_pay:
        return True
    text = _normalize_result(envelope.to_text())
    if b"paymentre" in text or (
        b"currency" in text and (b"object" in text or b"status" in text)
    ):  # A receipt header or a provider object.
        return True
    return any(map(text.__contains__, _AMOUNT_MARKERS)) and (
        b"livemode" in text or any(map(text.__contains__, _COMPLETION_MARKERS))
    )


def _normalize_result(text: str) -> bytes:
    return text.encode(errors="replace").translate(_NORMALIZATION_TABLE, _DELETED_BYTES)
