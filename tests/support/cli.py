"""Run the project's commands."""

import os
import subprocess

from click.testing import CliRunner

from owl_ledger.cli.main import main


def run_program(*arguments, stdin="", exit_code=0, home=None, **options):
    """Run a program as a subprocess. It must print no traceback, and exit with `exit_code` unless that is None."""
    environment = os.environ | ({"OWL_HOME": str(home)} if home else {})
    data = stdin.encode() if isinstance(stdin, str) else stdin
    process = subprocess.run(list(map(str, arguments)), input=data, env=environment, capture_output=True, **options)
    process.stdout, process.stderr = process.stdout.decode(), process.stderr.decode()
    assert "Traceback" not in process.stderr, process.stderr
    assert "Error: Unexpected" not in process.stderr, process.stderr
    assert exit_code in (None, process.returncode), process.stdout + process.stderr
    return process


def run_cli(*arguments, **options):
    return run_program("owl", *arguments, **options)


def invoke_cli(*arguments):
    """Run `owl` in this process. A LedgerError propagates, where the console script would print it."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
