"""Validation of rule files."""

import pytest

from owl_ledger.detect.rules.compiler import compile_rule_file
from owl_ledger.model.errors import InvalidInputError

HEADER = """name = "Acme"
keywords = ["acme"]

[[rule]]
id = "first"
tool = "one"
payee = ["call.to"]

[[rule]]
id = "pay"
"""


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('payee = ["cal.to"]', "Did you mean 'call'"),
        ('payee = ["Ann"]', "A constant is written '=Ann'"),
        ('payee = ["call.payTo"]', "snake case: 'pay_to'"),
        ('payee = ["call..to"]', "snake case"),
        ('payees = ["call.to"]', "Unknown key 'payees'. Did you mean 'payee'"),
        ('does = "pays"', "Invalid enum value 'pays'"),
        ("amount = 5", "Expected `array`"),
        ('amount = ["call.total in cents"]', "Unknown unit 'cents'"),
        ('amount = ["call.count * price"]', "'price' is not a selector"),
        ('currency = ["usd"]', "'usd' is not a selector"),
        ('hash = ["found.txid"]', "has no field 'txid'"),
        ('hash = ["text:(?<=a)b"]', "not an RE2 pattern"),
        ('command = "acme (?!list)"', "not an RE2 pattern"),
        ('when = [["call.to"]]', "length 2"),
        ('outcomes = [["ok", "result.status", "done"]]', "Invalid enum value 'ok'"),
        ('outcomes = [["paid", "reslt.status", "done"]]', "Did you mean 'result'"),
        ('domains = ["https://acme.com"]', "without scheme"),
        ("is_user_rule = false", "Unknown key"),
        ("charge = yes", "Invalid TOML"),
    ],
)
def test_error_names_the_file_line_and_cause(line, cause):
    with pytest.raises(InvalidInputError) as raised:
        compile_rule_file("acme", "acme.toml", f'{HEADER}{line}\ntool = "two"\n'.encode())
    assert str(raised.value).startswith("acme.toml:11: ") and cause in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('name = "Acme"', ":1: Missing key 'keywords'"),
        ('name = "Acme"\nkeywords = "acme"', ":1: The file has no"),
        ('name = "Acme"\nkeywords = "acme"\n[rule]\nid = "a"', ":3: Write each rule as"),
        (HEADER, ":9: A rule needs one of"),
        (HEADER.replace('pay"', 'first"') + 'tool = "two"', ":10: Duplicate rule id"),
        (HEADER + "does = 'nothing'\ncommand = 'acme'", ":12: 'command' exempts every operation"),
        (HEADER + "tool = 'two'\n[read_only]\nserver = 'acme'\ntool = '.*'", ":14: 'tool' exempts every operation"),
        (HEADER + "tool = 'two'\n[read_only]\ntool = 'get'", ":12: [read_only] needs both"),
        (HEADER + "tool = 'two'\n[[example]]\nfinds = []", ":12: An example needs"),
        ("a = " + "[" * 5000, ":1: Invalid TOML"),
        ("#" * 300_000, ":1: The file is larger"),
    ],
    ids=lambda value: value[-30:],
)
def test_invalid_structure_is_rejected(text, message):
    with pytest.raises(InvalidInputError) as raised:
        compile_rule_file("acme", "acme.toml", text.encode())
    assert f"acme.toml{message}" in str(raised.value)


def test_byte_order_mark_crlf_and_string_shorthand_are_accepted():
    text = HEADER + 'tool = "two"\namount = ["call.total"]\n'
    variant = "\ufeff" + text.replace('["call.total"]', '"call.total"').replace("\n", "\r\n")
    assert compile_rule_file("acme", "a", variant.encode()) == compile_rule_file("acme", "a", text.encode())
