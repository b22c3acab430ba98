import pytest

from owl_ledger.model.timestamps import normalize_timestamp


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2026-03-01T12:00:00.120Z", "2026-03-01T12:00:00.120Z"),
        ("2026-03-01t12:00:00.120z", "2026-03-01T12:00:00.120Z"),
        ("2026-03-01T12:00:00.120Z ", "2026-03-01T12:00:00.120Z"),
        ("2026-03-01T12:00:00.1209Z", "2026-03-01T12:00:00.120Z"),
        ("2026-03-01T12:00:00.120+01:00", "2026-03-01T11:00:00.120Z"),
        ("2026-W09-7T12:00:00.120Z", "2026-03-01T12:00:00.120Z"),
        ("2026-02-30T12:00:00.120Z", None),
        ("2026-03-01T12:00:00.١٢٠Z", None),
    ],
)
def test_normalize_timestamp_returns_canonical_form(text, expected):
    assert normalize_timestamp(text) == expected
