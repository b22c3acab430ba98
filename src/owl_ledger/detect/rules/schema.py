"""The types of a rule file. docs/adding-a-rule.md documents each key, so field names are public."""

from typing import Final, Literal, NamedTuple

from owl_ledger.detect.outcome.keywords import Outcome

Selectors = tuple[str, ...]
Conditions = tuple[tuple[str, str], ...]  # Each is a selector and a regex.

READ_ONLY_RULE: Final = "read-only"
UNKNOWN_RULE: Final = "unknown"


class Rule(NamedTuple):
    id: str
    about: str
    does: Literal["pay", "request", "swap", "trade", "grant", "lookup", "nothing", "unknown"] = "pay"

    tool: str | None = None
    command: str | None = None
    request: str | None = None
    shape: tuple[str, str] | None = None
    server: str | None = None
    domains: tuple[str, ...] = ()
    client: Conditions = ()
    any_host: bool | Conditions = False
    operation: tuple[str, ...] = ()
    switches: tuple[str, ...] = ()
    inside: tuple[str, ...] = ()
    when: Conditions = ()
    unless: Conditions = ()
    dry_run: tuple[str, ...] = ()

    general: bool = False
    announced: bool = True
    service: Selectors = ()
    charge: bool = False
    legs: str | None = None
    amount: Selectors = ()
    cap: Selectors = ()
    decimals: tuple[tuple[str, int], ...] = ()
    currency: Selectors = ()
    side: Selectors = ()
    pair: Selectors = ()
    quantity: Selectors = ()
    transaction: Selectors = ()
    chain: Selectors = ()
    default_chain: str | None = None
    payee: Selectors = ()
    url: Selectors = ()
    hash: Selectors = ()
    confirmation: Selectors = ()
    key: Selectors = ()
    receipt_url: Selectors = ()
    test: Conditions = ()
    sandbox: str | None = None
    outcomes: tuple[tuple[Outcome, str, str], ...] = ()
    otherwise: Outcome | None = None
    last_line: str | None = None

    # Set by the compiler and the loader, never by a file.
    path_words: tuple[str, ...] = ()  # The literal words of `request`.
    endpoints: tuple[tuple[str, str], ...] = ()  # For each path, the words of its last segment, and all its words.
    is_user_rule: bool = False


class ReadOnlyOperations(NamedTuple):
    """The operations that move no money. Every other operation of `program`, `server` or `domains` is guarded."""

    program: str | None = None
    command: str | None = None
    server: str | None = None
    tool: str | None = None
    request: str | None = None


class Example(NamedTuple):
    finds: tuple[str, ...]
    command: str | None = None
    tool: str | None = None
    args: str = "{}"
    result: str = ""
    rule: str | None = None
    reserves: tuple[str, ...] | None = None


class FileHeader(NamedTuple):
    name: str
    keywords: tuple[str, ...]
    category: str = ""
    source: str = ""
    markers: tuple[str, ...] = ()
    priority: int = 0


class RuleFile(NamedTuple):
    provider: str  # The file name without `.toml`.
    header: FileHeader
    rules: tuple[Rule, ...]
    examples: tuple[Example, ...]
