"""Upper bounds of iteration counts. None means that the command line does not determine the count."""

import re
from collections.abc import Sequence
from math import prod

from owl_ledger.detect.shell.command import Command


def count_loop_values(values: Sequence[str]) -> int | None:
    """Count the words that the list of a `for` loop expands to: `a b`, `{1..20}`, `$(seq 3)`."""
    counts = [_count_expansion(value) for value in values]
    return None if not counts or None in counts else sum(filter(None, counts))


def _count_expansion(word: str) -> int | None:
    if match := re.fullmatch(r"(?:\$\(|`)\s*seq ([^$`()]+)[)`]", word):
        return _count_sequence(match[1].split())
    if any(character in word for character in "$`*?["):
        return None
    counts = []
    for body in re.findall(r"\{([^{}]*)\}", word):
        first, _, last = body.partition("..")
        counts.append(
            (_count_sequence([first, last]) or _count_sequence([last, first])) if last else body.count(",") + 1
        )
    return None if None in counts or len(counts) != word.count("{") else prod(filter(None, counts))


def _count_sequence(arguments: Sequence[str]) -> int | None:
    """Count the output lines of `seq [FIRST [STEP]] LAST`."""
    if not 0 < len(arguments) <= 3 or not all(re.fullmatch("[0-9]{1,9}", argument) for argument in arguments):
        return None
    *rest, last = map(int, arguments)
    first, step = (*rest, 1, 1)[:2]
    return (len(range(first, last + 1, step)) or None) if step else None


def count_arithmetic_loop(header: str) -> int | None:
    """Count the iterations of `for ((i = 0; i < 5; i++))`."""
    match = re.match(r"for\(\((\w+)=([0-9]{1,9});\1<(=?)([0-9]{1,9});(?:\1\+\+|\+\+\1)\)\)", "".join(header.split()))
    return max(int(match[4]) - int(match[2]) + len(match[3]), 1) if match else None


def count_output_items(command: Command) -> int | None:
    """Count the words that `command` prints, which bounds the iterations of `xargs` or `while read`."""
    arguments = command.words[1:]
    if command.repeat_count != 1 or not arguments:
        return None
    if command.program == "seq":
        return _count_sequence(arguments)
    if command.program == "printf" and arguments[0] in ("%s\\n", "%s\n"):
        arguments = arguments[1:]
    elif command.program != "echo":
        return None
    return count_loop_values(" ".join(arguments).replace("\\n", " ").split())


def multiply_counts(first: int | None, second: int | None) -> int | None:
    product = first and second and first * second
    return product if product and product <= 10**9 else None
