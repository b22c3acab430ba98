"""Claude Code's shell results and task notifications."""

import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from owl_ledger.host_formats.common import build_shell_result
from owl_ledger.model.call import Result
from owl_ledger.model.json_codec import JsonObject, get_string

CLAUDE_SHELL_TOOLS: Final = ("Bash", "PowerShell")
TASK_NOTIFICATION_PREFIX: Final = "<task-notification>"
_TASK_NOTIFICATION_PATTERN: Final = (
    r"<task-notification>\s*<task-id>[^<]*</task-id>\s*<tool-use-id>([^<]*)</tool-use-id>\s*"
    r"(?:<[\w-]+>[^<]*</[\w-]+>\s*)*?<output-file>([^<]*)</output-file>\s*<status>(\w+)</status>\s*(?:<summary>(.*?)</summary>)?"
)


class TaskNotification(NamedTuple):
    """A notification that a background command or a subagent has ended."""

    call_id: str
    output_path: str
    status: str
    summary: str

    def build_result(self, output: str) -> Result:
        code = re.search(r"exit code (\d{1,3})\)?\s*$", self.summary)
        if self.status not in ("completed", "failed"):
            output = f"The command was {self.status}.\n{output}"
        return build_shell_result(output, int(code[1]) if code else None, failed=self.status != "completed")


def parse_claude_shell_result(response: JsonObject, full_output: str = "") -> Result:
    """Parse Bash's `tool_response`. `full_output` is the content of `persistedOutputPath`, if stdout was truncated."""
    output = "\n".join(filter(None, (full_output or get_string(response, "stdout"), get_string(response, "stderr"))))
    if response.get("interrupted"):
        return Result(f"The command was interrupted.\n{output}", is_error=True)
    return Result(output, running=bool(response.get("backgroundTaskId")))


def parse_task_notifications(prompt: str) -> Iterator[TaskNotification]:
    for match in re.finditer(_TASK_NOTIFICATION_PATTERN, prompt, re.DOTALL):
        yield TaskNotification(*match.groups(""))
