"""HTTP requests to the community pattern server."""

import os
import uuid
from contextlib import suppress
from hashlib import sha256
from typing import Final

lazy import httpx2

from owl_ledger.ledger.threads import run_in_thread
from owl_ledger.model.errors import InvalidInputError, UnavailableError
from owl_ledger.model.json_codec import JsonObject, decode_json, encode_json
from owl_ledger.model.payment import Pattern
from owl_ledger.model.redact import sanitize_url
from owl_ledger.store.files import write_atomically
from owl_ledger.store.home import Home

MAX_FEED_BYTES: Final = 1 << 20
TIMEOUT_SECONDS: Final = 10.0
_HEADERS: Final = {
    "User-Agent": "owl-ledger",
    "Accept-Encoding": "identity",
}  # Compression would bypass the size limit.


def _get_api_url() -> str:
    return (os.environ.get("SPEND_LEDGER_API_URL") or "https://api.spend-ledger.com").rstrip("/")


def get_feed_url() -> str:
    return os.environ.get("SPEND_LEDGER_PATTERNS_URL") or f"{_get_api_url()}/patterns.json"


def get_submission_url() -> str:
    return f"{_get_api_url()}/patterns"


def post_pattern(home: Home, pattern: Pattern) -> None:
    body = {
        "submitter_hash": sha256(_load_or_create_install_id(home).encode()).hexdigest(),
        "tool_name_pattern": pattern.tool_name_pattern,
        "description": pattern.description,
    }
    send_request("POST", get_submission_url(), body | ({"category": pattern.category} if pattern.category else {}))


def _load_or_create_install_id(home: Home) -> str:
    path = home.get_path("install-id.json")
    with suppress(FileNotFoundError, InvalidInputError, KeyError, TypeError), open(path, "rb") as file:
        return str(decode_json(file.read())["install_id"])
    home.create_directory()
    install_id = str(uuid.uuid4())
    write_atomically(path, encode_json({"install_id": install_id}).encode())
    return install_id


def send_request(method: str, url: str, body: JsonObject | None = None) -> bytes:
    def read_response() -> bytes:
        headers = _HEADERS | ({"Content-Type": "application/json"} if body else {})
        content = encode_json(body).encode() if body else None
        with httpx2.stream(method, url, content=content, headers=headers, timeout=TIMEOUT_SECONDS) as response:
            if not response.is_success:
                raise UnavailableError(f"{sanitize_url(url)} answered with status {response.status_code}.")
            data = bytearray()
            for chunk in response.iter_raw():
                data += chunk
                if len(data) > MAX_FEED_BYTES:
                    raise InvalidInputError(
                        f"{sanitize_url(url)} sent more than the limit of {MAX_FEED_BYTES >> 20} MiB."
                    )
            return bytes(data)

    try:  # The client's timeout applies to each read, not to the whole response.
        return run_in_thread(read_response).result(TIMEOUT_SECONDS)
    except TimeoutError, httpx2.TimeoutException:
        raise UnavailableError(f"{sanitize_url(url)} took more than {TIMEOUT_SECONDS:g} seconds.") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, OSError) as error:
        raise UnavailableError(f"{sanitize_url(url)} can't be reached: {str(error).rstrip('.')}.") from None
