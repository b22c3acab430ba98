"""Find SDK calls such as `client.achTransfers.create({amount: 5})` in JavaScript or Python source code."""

import re
from collections.abc import Iterator
from typing import Final

from owl_ledger.detect.action import Action, Detection
from owl_ledger.detect.parsing.identifiers import make_word_set, split_identifier, to_snake_case
from owl_ledger.model.json_codec import Json, JsonObject

_MAX_CODE_LENGTH: Final = 100_000
_MAX_CALLS: Final = 50
_MAX_DEPTH: Final = 10
_TOKEN: Final = (
    r'''(?s)"""(?:.*?"""|.*)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?|`[^`]*`?|//[^\n]*|#[^\n]*|[\w.$]+|\S'''
)
_CONSTANTS: Final[dict[str, Json]] = {"true": True, "false": False, "null": None, "none": None}
_REPETITION_TOKENS: Final = ("for", "while", "def", "lambda", "map", "forEach", "flatMap", "reduce")
_RUN_VERBS: Final = make_word_set("execute exec run eval evaluate interpreter repl python javascript")
_DATABASE_WORDS: Final = make_word_set("db prisma objects models model repository collection table mock")
_UNKNOWN_VALUE: Final = "$expression"


def parse_sdk_calls(code: str, runner: Action) -> Iterator[Action]:
    """Yield each method call with named arguments as a tool call. Code that may repeat it leaves its count unknown."""
    if runner.form == "tool" and _RUN_VERBS.isdisjoint(split_identifier(runner.name)):
        return
    if "Mock(" in code:
        return
    server = runner.origin if runner.form == "tool" else ""
    tokens = [token for token in re.findall(_TOKEN, code[:_MAX_CODE_LENGTH]) if not token.startswith(("//", "#"))]
    function_count = tokens.count("function") + "".join(tokens).count("=>")
    may_repeat = function_count > 1 or any(token.rpartition(".")[2] in _REPETITION_TOKENS for token in tokens)
    starts = [index for index, token in enumerate(tokens) if "." in token and tokens[index + 1 : index + 2] == ["("]]
    for start in starts[:_MAX_CALLS]:
        receiver, _, method = tokens[start].partition(".")
        fields = _ArgumentParser(tokens, start + 2).parse_fields(0)
        if fields and receiver.isidentifier() and _DATABASE_WORDS.isdisjoint(tokens[start].lower().split(".")):
            action = Action("tool", to_snake_case(method), fields, f"{server} {receiver}")
            count = None if may_repeat else runner.repeat_count
            yield action._replace(repeat_count=count, has_other_steps=len(starts) > 1 or runner.form == "command")


def is_sdk_payment(action: Action, detection: Detection) -> bool:
    """Without a rule, a method needs a payment verb, an amount, and a currency or both a resource and a payee."""
    leg = detection.expected[0]
    has_amount = bool(leg.amount or leg.cap or leg.is_amount_ambiguous)
    return (
        detection.intent_type == "transfer"
        and not detection.needs_evidence
        and has_amount
        and bool(leg.currency or (leg.payee and "_" in action.name))
    )


class _ArgumentParser:
    def __init__(self, tokens: list[str], index: int) -> None:
        self.tokens = tokens
        self.index = index

    def peek_token(self, offset: int = 0) -> str:
        return self.tokens[self.index + offset] if self.index + offset < len(self.tokens) else ")"

    def parse_items(self, depth: int) -> list[tuple[str | None, Json]]:
        """Parse up to the closing bracket. An item that is not `key: value` or `key=value` has the key None."""
        items: list[tuple[str | None, Json]] = []
        while self.peek_token() not in (")", "]", "}"):
            key = to_snake_case(self.peek_token().strip("'\"")) if self.peek_token(1) in (":", "=") else None
            self.index += 2 * (key is not None)
            is_shorthand = key is None and self.peek_token().isidentifier() and self.peek_token(1) in (",", "}")
            key = to_snake_case(self.peek_token()) if is_shorthand else key  # `{ amount }`
            items.append((key, self.parse_value(depth)))
            self.index += self.peek_token() == ","
        self.index += 1
        return items

    def parse_fields(self, depth: int) -> JsonObject:
        """An object that is a positional argument supplies fields too."""
        fields: JsonObject = {}
        for key, value in self.parse_items(depth):
            fields.update({key: value} if key else value if isinstance(value, dict) else {})
        return fields

    def parse_value(self, depth: int) -> Json:
        values: list[Json] = []
        while (token := self.peek_token()) not in (",", ")", "]", "}"):
            self.index += 1
            if token in ("{", "(", "[") and depth < _MAX_DEPTH:
                is_list = token == "["
                values.append(
                    [item for _, item in self.parse_items(depth + 1)] if is_list else self.parse_fields(depth + 1)
                )
            elif token[0] in "'\"" or token[0].isdigit():
                values.append(token.strip("'\"") if token[0] in "'\"" else token.replace("_", ""))
            else:
                values.append(_CONSTANTS.get(token.lower(), _UNKNOWN_VALUE))
        return values[0] if len(values) == 1 else _UNKNOWN_VALUE
