"""Find passwords that only their position in a well-known program's command line identifies."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Final

from owl_ledger.model.redact.matching import compile_pattern, contains_any, find_matches
from owl_ledger.model.redact.prefilter import SecretSpan
from owl_ledger.model.redact.sensitive_keys import mask_value

_QUOTED: Final = r"'([^'\n]{1,200})'|\"([^\"\n]{1,200})\""
_VALUE: Final = rf"(?:{_QUOTED}|([^\s\"'\\]++))"
_LOGIN: Final = r"-(?:u(?<= -u)|-user)[ =]?[\"']?([^\s\"'\\:]{1,200}+:[^\s\"'\\]*+)"
# The rest of a program's name, then any of its arguments, also on continuation lines.
_ARGUMENTS: Final = r"[\w.-]{0,12}+ (?:[^\n|;&]|(?<=\\)\n){0,200}?(?<=\s)"
_OPERAND: Final = r"(?:'[^'\n]{1,200}'|\"[^\"\n]{1,200}\"|[^\s|;&-][^\s|;&]{0,200}+) "
_USER: Final = r"[\"']?[^\s\"':%,/]{1,100}+"
# Programs, and the pattern of the text between a program's name and its password. `prefilter` has a marker for each.
_PASSWORD_POSITIONS: Final = (
    (
        ("mysql", "mariadb", "7z", "unrar", "rar a"),
        rf"{_ARGUMENTS}-h?p(?!(?:rint0?|rintf|ath|rune|erm)\b)",
    ),  # Not `find`.
    (("sshpass",), r"(?: -[vV])? -p ?"),
    (("login ", "keychain "), r"(?:[^\n|;&]{0,200}? )??-p "),
    (("mongo", "cqlsh", "cypher-shell", "useradd", "usermod"), rf"{_ARGUMENTS}-p (?!\d+:\d)"),
    (("zip", "sqlcmd", "bcp", "ipmitool", "mosquitto_", "ssh-keygen"), rf"{_ARGUMENTS}-P "),
    (("ssh-keygen",), rf"{_ARGUMENTS}-N "),
    (("redis-cli", "valkey-cli"), rf"{_ARGUMENTS}(?:-a |(?i:auth) (?:{_OPERAND}(?=[^\s|;&>]))?)"),
    (("ldap", "add-generic-password", "add-internet-password"), rf"{_ARGUMENTS}-w "),
    (("secret set",), rf"{_ARGUMENTS}(?:-b|--body) "),
    (("curl",), rf"{_ARGUMENTS}-b "),
    (("curl",), rf"{_ARGUMENTS}(?:-[A-Za-z]{{1,8}}u |-U |--proxy-user[ =]){_USER}:"),
    (("http ", "https ", "xh "), rf"(?:[^\n|;&]{{0,200}}? )??-a {_USER}:"),
    (("smbclient", "rpcclient"), rf"{_ARGUMENTS}-U ?{_USER}%"),
    (("lftp",), rf"{_ARGUMENTS}-u {_USER},"),
    (("openssl",), rf"{_ARGUMENTS}-k "),
    (("keytool", "jarsigner"), rf"{_ARGUMENTS}-(?:src|dest)?storepass "),
    (("keytool", "jarsigner"), rf"{_ARGUMENTS}-(?:src|dest)?keypass "),
    (("htpasswd",), rf" -(?=\w{{0,5}}n)(?=\w{{0,5}}b)\w++ {_OPERAND}"),
    (("htpasswd",), rf" (?:-[^\Wb]{{1,5}} )?-(?!\w{{0,5}}n)(?=\w{{0,5}}b)\w++ (?:-\w++ )?{_OPERAND}{_OPERAND}"),
    (("rabbitmqctl add_user", "rabbitmqctl change_password", "wpa_passphrase"), rf" {_OPERAND}"),
    (("mysqladmin",), rf"{_ARGUMENTS}password "),
    (("sqlplus",), rf"{_ARGUMENTS}{_USER}/(?=\w)"),
    (("vault login",), r" (?!-)"),
    (("IDENTIFIED BY", "identified by", "PASSWORD"), r" (?='[^\s'])"),
)
_PROGRAMS: Final = tuple(program for programs, _ in _PASSWORD_POSITIONS for program in programs)

# Text that `echo` or a here-string gives to a program that reads a password from standard input.
_PASSWORD_READER: Final = (
    r"(?:sudo (?:-\w+ ){0,3}-\w?S|chpasswd|passwd\b|[^\n|;&<]{0,200}?"
    r"(?:-(?:password|passphrase|secret|token|key)-(?:stdin|fd)|--with-token|secret (?:set|put|create)))"
)
_STDIN_TEXT: Final = rf"(?:{_QUOTED}|([^\s\"'|;&]{{1,200}}+))"
_PIPED_PASSWORD: Final = (
    rf"\b(?:echo|printf) (?:-[ne]+ |[\"']?%s(?:\\n)?[\"']? )?{_STDIN_TEXT} ?\| ?(?=(?:sudo )?{_PASSWORD_READER})"
)
_HERE_STRING_PASSWORD: Final = rf"(?:^|(?<=[\n;&|] )|(?<=\n)){_PASSWORD_READER}[^\n|;&<]{{0,200}}+<<< ?{_STDIN_TEXT}"
_SUBSTITUTED_PASSWORD: Final = rf"-pass(?:word|phrase)?(?:-file)?[ =]<\(echo (?:-n )?{_STDIN_TEXT}"


def scan_password_arguments(text: str) -> Iterator[SecretSpan]:
    if " -u" in text or "--user" in text:
        for match in compile_pattern(_LOGIN).finditer(text):
            if "://" not in match[1] and (mask := mask_value("login", match[1])):
                yield match.start(1), match.end(1), mask + (":" if match[1].endswith(":") else "")
    yield from _scan_password_positions(text)


def _scan_password_positions(text: str) -> Iterator[SecretSpan]:
    for programs, position in _PASSWORD_POSITIONS if contains_any(text, _PROGRAMS) else ():
        if contains_any(text, programs):
            names = "|".join(programs)
            yield from _mask_last_groups(find_matches(f"(?:{names}){position}{_VALUE}", names, text))


def mask_password_arguments(words: list[str]) -> list[str]:
    """Mask the passwords in a command line that is given as a list of words."""
    # An underscore in place of each separator keeps a word whole, at the same offsets.
    line = " ".join(compile_pattern(r"[\s\"'\\|;&]").sub("_", word) for word in words)
    word_starts = list(accumulate((len(word) + 1 for word in words), initial=0))
    masked_words = list(words)
    for start, _, mask in sorted(_scan_password_positions(line), reverse=True):
        index = bisect_right(word_starts, start) - 1
        masked_words[index] = words[index][: start - word_starts[index]] + mask
    return masked_words


def scan_piped_passwords(text: str) -> Iterator[SecretSpan]:
    yield from _mask_last_groups(find_matches(_PIPED_PASSWORD, "echo |printf ", text))
    if "<<<" in text:
        yield from _mask_last_groups(compile_pattern(_HERE_STRING_PASSWORD).finditer(text))
    if "<(echo " in text:
        yield from _mask_last_groups(compile_pattern(_SUBSTITUTED_PASSWORD).finditer(text))


def _mask_last_groups(matches: Iterator[re.Match[str]]) -> Iterator[SecretSpan]:
    for match in matches:
        group = match.lastindex or 0
        if mask := mask_value("secret", match[group]):
            yield match.start(group), match.end(group), mask
