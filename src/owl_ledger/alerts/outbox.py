"""Outgoing alerts: suppression, grouping and a retry queue for each destination.

The worker stores all of it in one file, so advancing the scan position and queueing alerts is atomic.
"""

from collections.abc import Collection
from typing import Final

import msgspec

from owl_ledger.ledger.worker_launcher import WORKER_DIRECTORY
from owl_ledger.model.timestamps import DAY, HOUR, MINUTE
from owl_ledger.store.files import write_atomically
from owl_ledger.store.home import Home

MAX_QUEUE_LENGTH: Final = 200
RETRY_DELAYS_SECONDS: Final = (2, 5, 10, 15, 30, MINUTE, 2 * MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR)
# The delay after each consecutive message of a group.
GROUP_DELAYS_SECONDS: Final = (MINUTE, 5 * MINUTE, 30 * MINUTE, 2 * HOUR)
_MAX_ALERTS_PER_MESSAGE: Final = 3  # Keeps a message under Discord's 2,000 characters.
_MAX_SUPPRESSED_KEYS: Final = 5000


class Alert(msgspec.Struct, frozen=True):
    group: str  # Alerts of one group share a message.
    key: str  # Alerts with one key are sent once in `suppression_seconds`.
    title: str
    text: str
    suppression_seconds: float = msgspec.field(default=DAY, name="silence_seconds")


class AlertMessage(msgspec.Struct, frozen=True):
    title: str
    body: str
    urgent: bool = True


class AlertGroup(
    msgspec.Struct, rename={"omitted_count": "more", "message_count": "messages", "due_time": "quiet_until"}
):
    alerts: list[Alert] = []
    omitted_count: int = 0
    message_count: int = 0
    due_time: float = 0


class DeliveryQueue(msgspec.Struct, rename={"pending": "waiting", "failure_count": "failures", "due_time": "next_try"}):
    pending: list[AlertMessage] = []
    failure_count: int = 0
    due_time: float = 0
    error: str | None = None
    last_sent: float | None = None

    def enqueue_message(self, message: AlertMessage, now: float) -> None:
        self.pending.append(message)
        if len(self.pending) > MAX_QUEUE_LENGTH:
            del self.pending[1]  # The first message may be in flight.
        self.due_time = min(self.due_time, now)

    def record_attempt(self, error: str | None, now: float) -> None:
        self.error = error
        if error is None:
            del self.pending[0]
            self.failure_count, self.due_time, self.last_sent = 0, now, now
            return
        self.due_time = now + RETRY_DELAYS_SECONDS[min(self.failure_count, len(RETRY_DELAYS_SECONDS) - 1)]
        self.failure_count += 1
        if self.failure_count > len(RETRY_DELAYS_SECONDS):  # Rotate: the service may reject only this message.
            self.pending.append(self.pending.pop(0))


class Outbox(msgspec.Struct, rename={"suppressed_until": "told"}):
    next_seq: int | None = None  # The first entry not yet read.
    digest_from: str = ""  # The start of the first day that no digest has covered.
    suppressed_until: dict[str, float] = {}  # By alert key.
    groups: dict[str, AlertGroup] = {}
    queues: dict[str, DeliveryQueue] = {}  # By the destination's id.

    def select_destinations(self, ids: Collection[str]) -> Outbox:
        """Return an outbox with queues for exactly `ids`. It is reset if it had none of them."""
        outbox = self if any(name in self.queues for name in ids) else Outbox()
        outbox.queues = {name: outbox.queues.get(name) or DeliveryQueue() for name in ids}
        return outbox

    def add_alert(self, alert: Alert, now: float) -> None:
        if self.suppressed_until.get(alert.key, 0) > now:
            return
        self.suppressed_until.pop(alert.key, None)
        self.suppressed_until[alert.key] = now + alert.suppression_seconds
        if len(self.suppressed_until) > _MAX_SUPPRESSED_KEYS:
            del self.suppressed_until[next(iter(self.suppressed_until))]
        group = self.groups.setdefault(alert.group, AlertGroup())
        if len(group.alerts) < _MAX_ALERTS_PER_MESSAGE:
            group.alerts.append(alert)
        else:
            group.omitted_count += 1

    def clear_suppression(self, prefix: str) -> None:
        self.suppressed_until = {
            key: until for key, until in self.suppressed_until.items() if not key.startswith(prefix)
        }
        for name, group in self.groups.items():
            if name.startswith(prefix):
                group.message_count, group.due_time = 0, 0

    def flush_groups(self, now: float) -> None:
        """Queue one message for each group that is due."""
        for name, group in list(self.groups.items()):
            delay = GROUP_DELAYS_SECONDS[min(group.message_count, len(GROUP_DELAYS_SECONDS) - 1)]
            if group.alerts and group.due_time <= now:
                is_new_burst = group.due_time + delay <= now
                self.broadcast_message(_build_group_message(group), now)
                self.groups[name] = AlertGroup(
                    message_count=1 if is_new_burst else group.message_count + 1,
                    due_time=now + (GROUP_DELAYS_SECONDS[0] if is_new_burst else delay),
                )
            elif not group.alerts and group.due_time + delay <= now:
                del self.groups[name]

    def broadcast_message(self, message: AlertMessage, now: float) -> None:
        for queue in self.queues.values():
            queue.enqueue_message(message, now)

    def get_next_due_time(self) -> float:
        queue_times = (queue.due_time for queue in self.queues.values() if queue.pending)
        group_times = (group.due_time for group in self.groups.values() if group.alerts)
        return min((*queue_times, *group_times), default=float("inf"))


def _build_group_message(group: AlertGroup) -> AlertMessage:
    count, texts = len(group.alerts) + group.omitted_count, [alert.text for alert in group.alerts]
    more = [f"And {group.omitted_count} more. The dashboard lists them all."] if group.omitted_count else []
    title = group.alerts[0].title
    return AlertMessage(title if count == 1 else f"{title} ({count})", "\n\n".join((*texts, *more)))


def load_outbox(home: Home) -> Outbox:
    try:
        with open(home.get_path(WORKER_DIRECTORY, "outbox.json"), "rb") as file:
            return msgspec.json.decode(file.read(), type=Outbox)
    except FileNotFoundError, msgspec.DecodeError:
        return Outbox()


def save_outbox(home: Home, outbox: Outbox) -> None:
    if outbox != load_outbox(home):
        write_atomically(home.get_path(WORKER_DIRECTORY, "outbox.json"), msgspec.json.encode(outbox))
