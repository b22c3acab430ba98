"""RPC errors, their JSON encoding and their HTTP statuses."""

from owl_ledger.model.errors import InvalidInputError, LedgerError, NotFoundError, UnavailableError
from owl_ledger.model.json_codec import JsonObject


class UnauthorizedError(UnavailableError):
    code = "unauthorized"


class ForbiddenError(LedgerError):
    code = "forbidden"


class PayloadTooLargeError(InvalidInputError):
    code = "too_large"


class RateLimitError(UnavailableError):
    code = "too_fast"


class StalePatternsError(LedgerError):
    """The client analyzed a call with outdated patterns. Nothing was written."""

    code = "stale_patterns"


class TransportError(UnavailableError):
    """The network failed. The server may still have processed the request."""

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


def encode_error(error: LedgerError) -> JsonObject:
    earlier = getattr(error, "earlier", "")
    return {"error": str(error), "code": error.code, **({"earlier": earlier} if earlier else {})}


def decode_error(response: JsonObject) -> LedgerError:
    error_types = [LedgerError]
    for error_type in error_types:  # Breadth-first, so a class precedes the subclasses that inherit its code.
        error_types += error_type.__subclasses__()
    error_type = next((error_type for error_type in error_types if error_type.code == response["code"]), LedgerError)
    return error_type(response["error"], *([response["earlier"]] if "earlier" in response else []))


def get_http_status(error: LedgerError) -> int:
    """The default, 409, is a conflict with the ledger's state."""
    statuses = {
        UnauthorizedError: 401,
        ForbiddenError: 403,
        NotFoundError: 404,
        PayloadTooLargeError: 413,
        RateLimitError: 429,
        InvalidInputError: 400,
        UnavailableError: 503,
    }
    return next((status for error_type, status in statuses.items() if isinstance(error, error_type)), 409)
