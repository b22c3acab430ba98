"""The stream protocol for the OpenCode and Pi plugins, whose `after` may add `exit_code` and `output_file`.

These fields are not part of `stream`, because a server must not read files that a caller names.
"""

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.host_formats.common import build_shell_result, read_output_file
from owl_ledger.hosts import stream
from owl_ledger.hosts.state_files import StateFiles
from owl_ledger.model.json_codec import JsonObject, get_string


def handle_event(client: LedgerClient, host: str, event: JsonObject) -> JsonObject:
    if event.get("event") == "prompt":
        StateFiles(client.context.home, host).record_hook_run()
    elif isinstance(output := event.get("result"), str):
        output = read_output_file(get_string(event, "output_file")) or output
        result = build_shell_result(output, event.get("exit_code"), failed=bool(event.get("is_error")))
        event = event | {"result": result.value, "is_error": result.is_error}
    return stream.handle_event(client, event)
