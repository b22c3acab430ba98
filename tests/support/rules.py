"""The built-in rule files. `python -m tests.support.rules` regenerates their index and docs table."""

import re
from pathlib import Path

from owl_ledger.detect.rules.compiler import build_index, compile_rule_file
from owl_ledger.detect.rules.loader import INDEX_PATH

RULE_FILES = [
    compile_rule_file(path.stem, str(path), path.read_bytes())
    for path in sorted(Path(INDEX_PATH).parent.glob("*.toml"))
]
PROVIDERS_PAGE = Path(__file__).parents[2] / "docs" / "providers.md"


def format_provider_table():
    rows = ["| Category | Provider | Recorded as a payment | Read from |", "| --- | --- | --- | --- |"]
    for rule_file in sorted(RULE_FILES, key=lambda rule_file: rule_file.header.category):
        paying = (rule.about for rule in rule_file.rules if rule.does in ("pay", "swap", "trade", "request"))
        header = rule_file.header
        rows.append(f"| {header.category} | {header.name} | {'; '.join(paying).replace('|', '/')} | {header.source} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    Path(INDEX_PATH).write_text(build_index(RULE_FILES))
    page = PROVIDERS_PAGE.read_text()
    PROVIDERS_PAGE.write_text(re.sub(r"\| Category \| Provider .*\n(\|.*\n)*", lambda _: format_provider_table(), page))
