"""An approximate split of a command line, for ordinary calls, where loading the parser would slow every hook."""

import re
from typing import Final

from owl_ledger.detect.shell.command import Command
from owl_ledger.detect.shell.wrappers import expand_wrappers, get_nested_line

_MAX_LINE_LENGTH: Final = 65536
_MAX_DEPTH: Final = 4
# A redirection, an operator, or a word.
_TOKEN: Final = r"""[0-9&]?[<>]+&?|\$\(|&&|\|\||[;&|()`\n]|(?:\\.|[^ \t\n;&|()`<>"'$]|\$(?!\()|"[^"]*"|'[^']*')+"""
_OPERATORS: Final = frozenset({";", "&", "&&", "|", "||", "(", ")", "$(", "`", "\n"})
_METACHARACTERS: Final = frozenset("\\\"'$<>;&|()`\n\t")
_LOOP_KEYWORDS: Final = ("for", "while", "until")
_KEYWORDS: Final = frozenset({*_LOOP_KEYWORDS, "if", "then", "elif", "else", "fi", "do", "done", "!", "{", "}"})


def split_command_line(line: str, depth: int = 0) -> list[Command]:
    """Return the commands of `line`. Every command in a loop or a function has an unknown `repeat_count`."""
    line, stdin = _split_here_document(line[:_MAX_LINE_LENGTH].replace("\\\n", " "))
    commands: list[Command] = []
    words: list[str] = []
    variables: dict[str, str] = {}
    redirects: list[tuple[str, str]] = []
    loop_depth, operator = int("()" in line and "{" in line), ""
    plain_tokens = line.replace(" 2>&1", " ").split(" ")
    is_simple = all(token in _OPERATORS or _METACHARACTERS.isdisjoint(token) for token in plain_tokens)
    tokens = iter([*(filter(None, plain_tokens) if is_simple else re.findall(_TOKEN, line)), ";"])
    for token in tokens:
        if token in _OPERATORS:
            if words and words[0] != "for" and words[0][:1] != "#":
                count = None if loop_depth > 0 else 1
                command = Command(tuple(words), {**variables}, tuple(redirects), stdin, (), count, operator == "|")
                for inner in expand_wrappers(command):
                    nested_line = get_nested_line(inner) if depth < _MAX_DEPTH else None
                    nested = split_command_line(nested_line, depth + 1) if nested_line else [inner]
                    commands += [item if inner.repeat_count else item._replace(repeat_count=None) for item in nested]
            words, redirects, operator = [], [], token
        elif not token.strip("0123456789&<>") and not token.isdigit():
            redirects.append((token, _expand_word(next(tokens, ""), variables)))
        elif not words and token in _KEYWORDS:
            loop_depth += (token in _LOOP_KEYWORDS) - (token == "done")
            words += [token] if token == "for" else []
        elif words in ([], ["export"]) and "=" in token and token.partition("=")[0].isidentifier():
            name, _, value = token.partition("=")
            variables[name] = _expand_word(value, variables)
        else:
            word = _expand_word(token, variables)
            words += word.split() if token[0] == "$" else [word]
    return commands


def _split_here_document(line: str) -> tuple[str, str | None]:
    start = line.find("<<")
    header, _, rest = line[start:].partition("\n")
    if start < 0 or header.startswith("<<<") or not rest:
        return line, None
    delimiter = (header.lstrip("<- ").split() or [""])[0].strip("'\"\\")
    body, _, tail = f"\n{rest}".partition(f"\n{delimiter}")
    return f"{line[:start]}{header}{tail}", body


def _expand_word(token: str, variables: dict[str, str]) -> str:
    if '"' in token or "'" in token:
        token = re.sub(r""""([^"]*)"|'([^']*)'""", r"\1\2", token)
    if "$" in token and variables:
        token = re.sub(r"\$\{?(\w+)\}?", lambda match: variables.get(match[1], match[0]), token)[:_MAX_LINE_LENGTH]
    return token.replace("\\", "")
