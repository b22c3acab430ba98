"""One TypedDict for each stored entry kind; payments and amendments are in `record`.

Keys are hashed and signed, so their spelling never changes. Import this module lazily: a hook needs only the types.
"""

from typing import Literal, NotRequired, TypedDict

from owl_ledger.model.call import Verdict, ViolationCode
from owl_ledger.model.json_codec import Json, JsonObject
from owl_ledger.model.record import CallContext, Leg

Delivery = Literal["ran", "running", "denied", "not_run"]


class BaseEntry(TypedDict):
    timestamp: str
    token: NotRequired[str]  # On a server, the name of the writer's token.
    request_id: NotRequired[str]  # On a server, the client's id for a request that it may resend.


class ReviewAnswer(TypedDict, total=False):
    """Sets the state of the refusal `answers`."""

    answers: str
    answer: Literal["approved", "rejected"]


class ActivityDetails(TypedDict, total=False):
    call_key: str | None
    payments: list[str]
    refusal: str


class ActivityEntry(BaseEntry, ActivityDetails):
    entry: Literal["activity"]
    tool: str
    args: Json
    result: str
    wallet: str
    chain: str
    status: Literal["ok", "error"]
    agent: str
    session: str
    delivery: Delivery
    call_id: NotRequired[str]
    inner_key: NotRequired[str]  # The arguments key of a call that the MCP proxy logged.


class TurnEntry(BaseEntry):
    entry: Literal["turn"]
    session: str
    request: str | None
    skill: str | None


class Reservation(BaseEntry):
    """A call in flight. A "join" entry replaces the "reserve" entry with the same id.

    One without legs expects no payment, and only lets a later event find the call.
    """

    entry: Literal["reserve", "join"]
    id: str
    session: str
    call_id: str
    fingerprint: str
    rule: NotRequired[str]
    context: CallContext
    legs: list[Leg]
    leg_keys: list[list[str]]  # Duplicate keys of each leg.
    keys: list[str]  # Duplicate keys of the whole call.
    arguments_key: NotRequired[str]
    asked: NotRequired[str]  # The refusal that the host is showing to its user.
    approval: NotRequired[str]  # The usage key of the approval that this call consumed.
    approval_time: NotRequired[str]  # This call's scheduled time under a recurring approval.
    waived: NotRequired[list[ViolationCode]]  # Waived by that approval, or by the host's user.
    proxy_run: NotRequired[str]  # The `owl run` whose proxy carries this host call's traffic.
    proxied_legs: NotRequired[list[Leg]]  # Legs that moved to reservations of that proxy.


class ReleaseEntry(BaseEntry, ReviewAnswer):
    entry: Literal["release"]
    id: str
    why: str


class RefusalEntry(BaseEntry):
    entry: Literal["refusal"]
    id: str
    verdict: Verdict
    rules: list[ViolationCode]
    cause: str
    earlier: str | None  # The payment or reservation that the call duplicates.
    twin: bool  # No call id distinguishes this call from `earlier`.
    fingerprint: str
    context: CallContext
    legs: list[Leg]
    args: NotRequired[Json]
    keys: NotRequired[list[str]]  # Duplicate keys that a rewritten form of the call shares.
    observed: NotRequired[bool]  # The call ran, because the guard was not enforcing.


class Refusal(RefusalEntry):
    """The latest entry of a refusal, with its derived columns."""

    seq: int
    times: int
    state: Literal["held", "blocked", "observed", "approved", "rejected"]
    version: str  # Changes with the state and with anything that the owner is shown.


class StoredApproval(TypedDict):
    """An item of the state key `words:TOKEN:KEY`."""

    id: str
    session: str
    until: str
    lifts: list[ViolationCode]
    price: dict[str, str]
    every_seconds: int | None
    rejected: bool
    unbounded: NotRequired[bool]
    fingerprint: NotRequired[str]
    description: NotRequired[str]


class OwnerEntry(BaseEntry, ReviewAnswer):
    """Also has keys that describe `action`. A None in `state` removes that key."""

    entry: Literal["owner"]
    action: str
    state: JsonObject


class StateEntry(BaseEntry):
    entry: Literal["mark", "feed"]
    state: JsonObject


class CreatedEntry(BaseEntry):
    entry: Literal["created"]
    key: str


class AnchorEntry(BaseEntry):
    entry: Literal["anchor"]
    lasting: int


class ClearEntry(BaseEntry):
    entry: Literal["clear"]
    calls: int
    spans: list[list[int]]
    sha256: str
    before: str | None
    archive: str | None


class RepairEntry(BaseEntry):
    entry: Literal["repair"]
    problems: list[str]
    kept_in: str | None
    accepted_unsigned: NotRequired[list[int]]


type GuardEntry = ActivityEntry | TurnEntry | Reservation | ReleaseEntry | RefusalEntry | OwnerEntry
type Entry = GuardEntry | StateEntry | CreatedEntry | AnchorEntry | ClearEntry | RepairEntry
