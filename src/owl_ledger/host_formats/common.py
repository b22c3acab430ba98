"""Shell results, model names and persisted output files."""

import os
import stat

from owl_ledger.model.call import Result
from owl_ledger.model.json_codec import MAX_BYTES, Json, JsonObject, get_string


def read_output_file(path: str) -> str:
    """Return the content of a regular file, or "". Past MAX_BYTES, return its head and tail."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return ""
            data = file.read(min(status.st_size, MAX_BYTES // 2))
            if status.st_size > MAX_BYTES:
                file.seek(-MAX_BYTES // 2, os.SEEK_END)
                data += b"\n"
            return (data + file.read(min(status.st_size, MAX_BYTES // 2))).decode(errors="replace")
    except OSError, ValueError:
        return ""


def parse_milliseconds(value: Json) -> int | None:
    try:
        return int(value) if not isinstance(value, bool) and 0 <= value < 2**53 else None
    except TypeError:
        return None


def get_model_name(event: JsonObject) -> str:
    """Return the event's `model`, prefixed with its provider if the name identifies one."""
    model = get_string(event, "model")
    return ("anthropic/" if model.startswith("claude") else "openai/" if model.startswith("gpt-") else "") + model


def build_shell_result(output: str, exit_code: Json = None, *, failed: bool = False) -> Result:
    """Return `output` as a Result, prefixed with `exit_code` if that is a nonzero integer."""
    if type(exit_code) is int and exit_code:
        return Result(f"Exit code {exit_code}\n{output}", is_error=True)
    return Result(output, is_error=failed)
