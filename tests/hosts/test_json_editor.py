import json
import random

import json5
import pytest

from owl_ledger.hosts.setup.json_editor import patch_json, strip_comments


def apply_changes(text, **changes):
    old = json5.loads(text)
    return patch_json(text, old, {key: value for key, value in (old | changes).items() if value is not None})


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("{}\n", '{\n  "x": [\n    1\n  ]\n}\n'),
        ('{\r\n\t"a": 1.50\r\n}', '{\r\n\t"a": 1.50,\r\n\t"x": [\r\n\t\t1\r\n\t]\r\n}'),
        ("{\n  a: 'é}', // why\n}", "{\n  a: 'é}', // why\n  \"x\": [\n    1\n  ],\n}"),
        ('{\n  "a": "//" // why\n}', '{\n  "a": "//", // why\n  "x": [\n    1\n  ]\n}'),
    ],
)
def test_member_edit_preserves_formatting(before, after):
    assert apply_changes(before, x=[1]) == after
    assert apply_changes(after, x=None) == before


def test_strip_comments_preserves_offsets():
    assert strip_comments('{"a": "/* no */" /* x\ny */}// z') == '{"a": "/* no */"     \n    }    '


def generate_value(rng, depth=0):
    kind = rng.randrange(3 if depth == 3 else 5)
    if kind < 3:
        return rng.choice([2, -2.5, None, "a,]}", 'it\'s "//"', "\\", "/*"])
    if kind == 3:
        return [generate_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return {key: generate_value(rng, depth + 1) for key in rng.sample(["a", "b", "c"], rng.randrange(4))}


def format_random_json5(rng, value):
    def generate_trivia():
        return rng.choice(["", "", " ", "\n  ", "/* ] */", " // it's, }\n"])

    if not isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, dict):
        labels = [
            rng.choice([key, repr(key), json.dumps(key)]) + generate_trivia() + ":" + generate_trivia() for key in value
        ]
        pairs, brackets = zip(labels, value.values(), strict=True), "{}"
    else:
        pairs, brackets = (("", item) for item in value), "[]"
    items = [generate_trivia() + label + format_random_json5(rng, item) + generate_trivia() for label, item in pairs]
    return brackets[0] + ",".join(items) + (rng.choice(["", ","]) if items else "") + generate_trivia() + brackets[1]


def test_patched_text_parses_to_new_value():
    for seed in range(400):
        rng = random.Random(seed)
        old, new = ({"a": generate_value(rng), rng.choice("bc"): generate_value(rng)} for _ in range(2))
        text = format_random_json5(rng, old)
        assert json5.loads(patch_json(text, old, new)) == new, f"{seed=} {text=}"
