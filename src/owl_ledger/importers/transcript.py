"""Pair the calls of a transcript with their results."""

from collections.abc import Iterator

from owl_ledger.importers.call_replay import HistoricalCall
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import Json, JsonObject, get_string
from owl_ledger.model.timestamps import normalize_timestamp

_NO_RESULT = Result("The transcript has no result for this call.", running=True)


def filter_content_blocks(message: JsonObject, kind: str) -> list[JsonObject]:
    content = message.get("content")
    return [block for block in content if get_string(block, "type") == kind] if isinstance(content, list) else []


def extract_message_text(message: JsonObject) -> str:
    return get_string(message, "content") or "\n".join(
        get_string(block, "text") for block in filter_content_blocks(message, "text")
    )


class Transcript:
    def __init__(self) -> None:
        self.current_time = ""
        self.request = ""
        self.background_calls: dict[str, HistoricalCall] = {}  # By the host's process name.
        self._pending_calls: dict[str, HistoricalCall] = {}
        self._overwritten_calls: list[HistoricalCall] = []

    def set_time(self, timestamp: Json) -> None:
        self.current_time = normalize_timestamp(timestamp) or self.current_time

    def start_call(self, call: Call) -> None:
        if not self.current_time:
            raise InvalidInputError(f"The call {call.call_id[:60]!r} has no time.")
        earlier = self._pending_calls.get(call.call_id)
        if earlier and earlier.call != call:
            self._overwritten_calls.append(earlier)
        if call.tool:
            self._pending_calls[call.call_id] = HistoricalCall(
                call, _NO_RESULT, self.current_time, self.current_time, self.request
            )

    def get_pending_call(self, call_id: str) -> Call | None:
        historical = self._pending_calls.get(call_id)
        return historical.call if historical else None

    def discard_call(self, call_id: str) -> None:
        self._pending_calls.pop(call_id, None)

    def end_call(self, call_id: str, result: Result, process: str = "") -> Iterator[HistoricalCall]:
        """Yield the completed call, unless it continues in the background as `process`."""
        historical = self._pending_calls.pop(call_id, None)
        if historical is None:
            return
        historical = historical._replace(result=result, end_time=max(self.current_time, historical.start_time))
        if not (result.running and process):
            yield historical
            return
        if process in self.background_calls:  # Hosts reuse process names.
            yield self.background_calls[process]
        self.background_calls[process] = historical

    def update_background_call(self, process: str, result: Result) -> None:
        self.background_calls[process] = self.background_calls[process]._replace(
            result=result, end_time=self.current_time
        )

    def list_unfinished_calls(self) -> list[HistoricalCall]:
        """Return the background calls and the calls without a result, by start time."""
        return sorted(
            [*self.background_calls.values(), *self._pending_calls.values(), *self._overwritten_calls],
            key=lambda historical: historical.start_time,
        )
