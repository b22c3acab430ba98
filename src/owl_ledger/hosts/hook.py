"""`owl hook HOST`: the process that a host starts.

A stray line on stdout voids a denial, and exit code 2 blocks any call. So an error is one line on stderr and exit
code 1, which the installed command turns into a block only for tools that can pay.
"""

import os
import sys
from collections.abc import Callable
from typing import BinaryIO, Final
lazy import faulthandler

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.hosts.state_files import StateFiles
from owl_ledger.log import get_logger
from owl_ledger.model.errors import InvalidInputError, LedgerError
from owl_ledger.model.json_codec import JsonObject, decode_call_json, encode_json
from owl_ledger.store.binding import bind_server
lazy from owl_ledger.hosts import claude_code, codex, gemini_cli, ows, plugin_stream, stream
lazy from owl_ledger.hosts.openclaw import OpenClawAdapter
lazy from owl_ledger.store.idle_store import IdleStore

type EventHandler = Callable[[JsonObject], JsonObject | None]

# The home that `owl install` recorded, for a host that lacks or removes OWL_HOME.
INSTALL_HOME_VARIABLE: Final = "OWL_INSTALL_HOME"
_COMMAND_HOSTS: Final = ("claude-code", "codex", "gemini-cli", "ows")
_STREAM_HOSTS: Final = ("stream", "openclaw", "opencode", "pi")
_WATCHDOG_SECONDS: Final = 20


def run_hook(
    host: str,
    request_id: str = "",
    on_handled: Callable[[int], None] | None = None,
    idle_store: IdleStore | None = None,
) -> int:
    """Return the exit code. `on_handled` receives it once the response is written, before the ledger is closed."""
    stdout, sys.stdout = sys.stdout, sys.stderr
    client, exit_code = None, 1
    try:
        client = LedgerClient(os.environ.get("OWL_HOME") or os.environ.get(INSTALL_HOME_VARIABLE))
        client.context.request_id, client.context.idle_store = request_id, idle_store
        handle_event = _create_handler(host, client)
        if host != "stream":  # The user's own program starts that, with its own environment.
            _save_server(client)
        if host in _STREAM_HOSTS:
            _serve_stream(handle_event, stdout.buffer)
        elif _handle_single_event(host, handle_event, stdout.buffer):
            StateFiles(client.context.home, host).record_hook_run()
        exit_code = 0
    except KeyboardInterrupt:
        pass
    except Exception as error:
        get_logger(__name__).warning(_report_error(error))
    finally:
        if on_handled:
            on_handled(exit_code)
        if client:
            client.close(sign=host in (*_STREAM_HOSTS, "ows"))
        sys.stdout = stdout
    return exit_code


def _create_handler(host: str, client: LedgerClient) -> EventHandler:
    match host:
        case "claude-code":
            return lambda event: claude_code.handle_event(client, event)
        case "codex":
            return lambda event: codex.handle_event(client, event)
        case "gemini-cli":
            return lambda event: _run_with_watchdog(client, event)
        case "openclaw":
            return OpenClawAdapter(client).handle_event
        case "opencode" | "pi":
            return lambda event: plugin_stream.handle_event(client, host, event)
        case "ows":
            return lambda event: ows.handle_event(client, event)
        case "stream":
            cache: stream.AnalysisCache = {}
            return lambda event: stream.handle_event(client, event, cache)
    raise InvalidInputError(f"There is no hook for {host!r}. Choose from {', '.join(_COMMAND_HOSTS + _STREAM_HOSTS)}.")


def _run_with_watchdog(client: LedgerClient, event: JsonObject) -> JsonObject | None:
    """Gemini CLI runs a call whose hook times out, so exit with code 1 before its timeout."""
    with open(os.devnull, "wb") as devnull:
        faulthandler.dump_traceback_later(_WATCHDOG_SECONDS, file=devnull, exit=True)
        try:
            return gemini_cli.handle_event(client, event)
        finally:
            faulthandler.cancel_dump_traceback_later()


def _save_server(client: LedgerClient) -> None:
    try:
        bind_server(client.context.home)
    except (OSError, LedgerError) as error:
        get_logger(__name__).warning(f"Cannot save the server URL in the home. {error}")


def _handle_single_event(host: str, handle_event: EventHandler, output: BinaryIO) -> bool:
    """Return False for an event from Cursor, which runs Claude Code's hooks under a different contract."""
    event = _parse_event(sys.stdin.buffer.read())
    if host == "claude-code" and "cursor_version" in event:
        return False
    if host != "ows" and not isinstance(event.get("hook_event_name"), str):
        raise InvalidInputError("The event has no hook_event_name.")
    if response := handle_event(event):
        _write_response(response, output)
    return True


def _serve_stream(handle_event: EventHandler, output: BinaryIO) -> None:
    for line in sys.stdin.buffer:
        try:
            response = handle_event(_parse_event(line))
        except Exception as error:
            response = {"error": _report_error(error)}
        _write_response(response or {}, output)


def _write_response(response: JsonObject, output: BinaryIO) -> None:
    try:
        output.write(encode_json(response).encode() + b"\n")
        output.flush()
    except BrokenPipeError:  # The host has exited, but the results still in stdin must be recorded.
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())


def _parse_event(data: bytes) -> JsonObject:
    event = decode_call_json(data)
    if not isinstance(event, dict):
        raise InvalidInputError("An event must be a JSON object.")
    return event


def _report_error(error: Exception) -> str:
    """Return the message for the host. An unexpected exception is also stored for `owl doctor`."""
    if isinstance(error, LedgerError):
        return str(error)
    get_logger(__name__).exception("The hook failed.")
    return f"The hook failed: {type(error).__name__}: {error}"
