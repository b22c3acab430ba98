"""Console scripts. Hooks and Spend Ledger's scripts bypass click, whose import takes two interpreter starts."""

import os
import sys
lazy from collections.abc import Callable
lazy from typing import NoReturn

from owl_ledger.hosts.hook_client import minimize_import_time
lazy from owl_ledger.cli.dashboard import run_dashboard_script
lazy from owl_ledger.cli.legacy_scripts import log_transaction, query_log
lazy from owl_ledger.cli.main import main
lazy from owl_ledger.hosts.hook import run_hook
lazy from owl_ledger.model.errors import LedgerError
lazy from owl_ledger.model.text import escape_unprintable

_BROKEN_PIPE, _INTERRUPTED = 141, 130
_UNEXPECTED = "Unexpected {!r}. `owl verify` shows whether the ledger is damaged, and OWL_DEBUG=1 where this happened."


def run_owl() -> NoReturn:
    if len(sys.argv) == 3 and sys.argv[1] == "hook" and not sys.argv[2].startswith("-"):
        minimize_import_time()
        _exit_without_shutdown(run_hook(sys.argv[2]))
    sys.exit(_run_command(lambda: main(prog_name="owl")))


def run_log_transaction_script() -> NoReturn:
    minimize_import_time()
    _exit_without_shutdown(_run_command(lambda: log_transaction(sys.argv[1:]), is_script=True))


def run_query_log_script() -> NoReturn:
    minimize_import_time()
    _exit_without_shutdown(_run_command(lambda: query_log(sys.argv[1:]), is_script=True))


def run_dashboard_entry() -> NoReturn:
    sys.exit(_run_command(lambda: run_dashboard_script(sys.argv[1:]), is_script=True))


def _exit_without_shutdown(status: int) -> NoReturn:
    """The ledger is closed and the caller is waiting: interpreter shutdown would add a fifth to the time."""
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105
            stream.flush()
        except OSError:
            pass
    os._exit(status)


def _run_command(command: Callable[[], int], *, is_script: bool = False) -> int:
    """Return the exit status of `command`. Print any error, with a traceback only under `OWL_DEBUG=1`.

    With `is_script`, every error exits with 1, as in Spend Ledger.
    """
    if os.environ.get("SPEND_LEDGER_LOG") and sys.argv[1:2] not in (["doctor"], ["install"]):  # Those report it.
        print("SPEND_LEDGER_LOG is set, but the ledger's place is OWL_HOME: see `owl doctor`.", file=sys.stderr)
    try:
        status = command()
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = _BROKEN_PIPE
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except Exception as error:
        if os.environ.get("OWL_DEBUG"):
            raise
        message = str(error) if isinstance(error, LedgerError | OSError) else _UNEXPECTED.format(error)
        print("Error:", "\n".join(map(escape_unprintable, message.split("\n"))), file=sys.stderr)
        status = error.exit_code if isinstance(error, LedgerError) and not is_script else 1
    return status
