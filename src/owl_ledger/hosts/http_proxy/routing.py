"""Where a connection goes: through the user's own proxy or not, and decrypted or not."""

import os
import re
from base64 import b64encode
from typing import Final, Literal, NamedTuple
from urllib.parse import unquote, urlsplit
lazy from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

_MODEL_API_HOSTS: Final = re.compile(
    r"api\.(anthropic\.com|openai\.com|mistral\.ai|groq\.com|x\.ai|deepseek\.com|together\.xyz|cohere\.com)"
    r"|chatgpt\.com|[\w-]+\.openai\.azure\.com|bedrock-runtime\.[\w-]+\.amazonaws\.com"
    r"|(generativelanguage|cloudcode-pa|([\w-]+-)?aiplatform)\.googleapis\.com"
)
_MODEL_URL_VARIABLES: Final = ("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL", "GOOGLE_GEMINI_BASE_URL")


class UpstreamProxy(NamedTuple):
    scheme: Literal["http", "https"]
    address: tuple[str, int]
    authorization: str | None


def is_model_api(host: str, port: int) -> bool:
    urls = [urlsplit(os.environ[name]) for name in _MODEL_URL_VARIABLES if name in os.environ]
    is_configured = any((url.hostname, url.port or 443) == (host.lower(), port) for url in urls)
    return is_configured or _MODEL_API_HOSTS.fullmatch(host.lower()) is not None


def find_upstream_proxy(scheme: str, host: str, port: int) -> UpstreamProxy | None:
    """Return the proxy that the program would have used without `owl run`. Raise ValueError if it is unsupported."""
    names = (f"{scheme}_proxy", f"{scheme.upper()}_PROXY", "all_proxy", "ALL_PROXY")
    value = next(filter(None, map(os.environ.get, names)), None)
    if value is None or proxy_bypass_environment(f"{host}:{port}"):
        return None
    url = urlsplit(value if "://" in value else f"http://{value}")
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError(f"The upstream proxy must be an http or https URL, not {url.scheme!r}.")
    credentials = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
    authorization = format_basic_authorization(credentials) if url.username else None
    if url.scheme == "https":
        return UpstreamProxy("https", (url.hostname, url.port or 443), authorization)
    return UpstreamProxy("http", (url.hostname, url.port or 80), authorization)


def format_basic_authorization(credentials: str) -> str:
    return f"Basic {b64encode(credentials.encode()).decode()}"
