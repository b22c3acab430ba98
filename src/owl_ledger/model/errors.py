"""The errors that users see. A message gives the cause and any remedy. Each `code` is part of the wire protocol."""

from typing import ClassVar


class LedgerError(Exception):
    """A failed check or a refusal. Programs match `code`, never the message."""

    code: ClassVar[str] = "ledger_error"
    exit_code: ClassVar[int] = 1


class InvalidInputError(LedgerError):
    """Invalid data. Nothing was written."""

    code = "bad_input"


class UsageError(InvalidInputError):
    """An invalid flag or argument."""

    code = "wrong_call"
    exit_code = 2


class NotFoundError(LedgerError):
    code = "not_found"


class DuplicateRecordError(LedgerError):
    """A manual payment has the hash or the idempotency key of the record `earlier`."""

    code = "already_recorded"

    def __init__(self, message: str, earlier: str = "") -> None:
        super().__init__(message)
        self.earlier = earlier


class UnavailableError(LedgerError):
    """The ledger can't be reached or written."""

    code = "unavailable"


class CorruptDataError(LedgerError, ValueError):
    """Stored data differs from what was written."""

    code = "damaged"


class ConfigurationError(LedgerError):
    code = "bad_settings"


class VerificationError(LedgerError):
    """A signature, proof or hash is invalid."""

    code = "bad_proof"


class PaymentBlocked(LedgerError):
    """The guard refused a call, and it did not run. `id` is the argument of `owl approve` and `owl resolve`."""

    code = "payment_blocked"

    def __init__(self, reason: str, id: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.id = id
