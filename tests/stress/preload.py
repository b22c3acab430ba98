"""Importing this runs a writer's steps once, so that lazy imports are resolved before any fork."""

import random
import tempfile

from owl_ledger.client.ledger_client import LedgerClient
from tests.stress.writer import run_step

with tempfile.TemporaryDirectory() as home, LedgerClient(home) as ledger:
    for step in range(10):
        run_step(ledger, f"warm-{step}", random.Random(step), lambda kind, name: None)
