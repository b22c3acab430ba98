"""HTTP requests, from `curl`, `wget`, HTTPie or a fetch tool's arguments."""

from itertools import pairwise
from typing import Final
lazy from urllib.parse import unquote

from owl_ledger.detect.action import Action
from owl_ledger.detect.parsing.fields import format_scalar, normalize_keys, set_form_field
from owl_ledger.detect.parsing.identifiers import make_word_set, to_snake_case
from owl_ledger.detect.shell.command import Command
from owl_ledger.model.json_codec import Json, JsonObject

HTTP_CLIENTS: Final = make_word_set("curl wget http https xh xhs")
_SHORT_WITH_VALUE: Final = {"curl": "AbcCdDeEFHKmoPQrtTuUwxXyYz", "wget": "oOaiTtUPe"}
_BODY_FLAGS: Final = make_word_set(
    "-d -F --data --data-raw --data-binary --data-ascii --data-urlencode --json --form --form-string --post-data "
    "--body-data --post-file --body-file"
)
_LONG_WITH_VALUE: Final = _BODY_FLAGS | make_word_set(
    "--header --request --method --url --user --output --output-document --dump-header --max-time --connect-timeout "
    "--retry --retry-delay --retry-max-time --write-out --user-agent --cookie --cookie-jar --proxy --cacert --cert "
    "--key --resolve --referer --oauth2-bearer --config --noproxy --timeout --tries --upload-file --url-query"
)
_METHODS: Final = make_word_set("GET POST PUT PATCH DELETE HEAD OPTIONS")
_URL_KEYS: Final = ("url", "endpoint", "resource_url", "uri")
_TOOL_HOST: Final = "api"  # The host of a tool that takes only a path. It is remote, and no provider's own.
_BODY_KEYS: Final = ("body", "data", "json", "payload", "json_body", "form")


def parse_request_command(command: Command) -> Action | None:
    if command.program not in _SHORT_WITH_VALUE:
        return _parse_httpie_command(command)
    options, operands = parse_client_options(command)
    option_values = dict(options)
    url = option_values.get("--url") or max(operands, key=lambda word: "/" in word, default=None)
    if url is None or "--help" in option_values:
        return None
    bodies = [value for flag, value in options if flag in _BODY_FLAGS]
    fields: JsonObject = {}
    for body in bodies:
        merge_body_fields(fields, (command.stdin or "") if body == "@-" else body)
    headers = parse_headers([value for flag, value in options if flag in ("-H", "--header")])
    if login := option_values.get("-u") or option_values.get("--user"):
        headers.setdefault("authorization", login)
    method = option_values.get("-X") or option_values.get("--request") or option_values.get("--method")
    unparsed_bodies = tuple(
        body for body in bodies if isinstance(normalize_keys(body), str) and ("=" not in body or body[:1] in "{<$")
    )
    default_method = "POST" if bodies and "-G" not in option_values and "--get" not in option_values else "GET"
    path = url.partition("://")[2].partition("/")[2].partition("?")[0].replace("${", "")
    is_glob = ("[" in path or ("{" in path and "," in path)) and "-g" not in option_values
    retries = option_values.get("--retry", "") if "idempotency_key" not in headers else ""
    return _build_request_action(method or default_method, url, headers, fields)._replace(
        words=tuple(option_values),
        unparsed_bodies=unparsed_bodies,
        repeat_count=None if is_glob else max(sum("://" in operand for operand in operands), 1),
        max_attempts=1 + int(retries[:6]) if retries.isascii() and retries.isdigit() else 1,
    )


def parse_client_options(command: Command) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the (flag, value) pairs and the operands of a `curl` or `wget` command."""
    options, operands = [], []
    words = iter(command.words[1:])
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            options.append((flag, value if equals or flag not in _LONG_WITH_VALUE else next(words, "")))
        elif word.startswith("-"):
            for index, letter in enumerate(word[1:], 2):
                has_value = letter in _SHORT_WITH_VALUE[command.program]
                options.append((f"-{letter}", (word[index:] or next(words, "")) if has_value else ""))
                if has_value:
                    break
        else:
            operands.append(word)
    return options, operands


def _parse_httpie_command(command: Command) -> Action | None:
    words = command.words
    items = [word for before, word in pairwise(words) if word[:1] != "-" and before not in ("-a", "--auth")]
    method = items.pop(0) if items and items[0].upper() in _METHODS else None
    if not items or "--offline" in words:
        return None
    fields: JsonObject = {}
    headers = []
    merge_body_fields(fields, command.stdin or "")
    for item in items[1:]:
        name, equals, value = item.partition("=")
        if equals and ":" not in name.rstrip(":"):
            set_form_field(fields, name.rstrip(":"), value)
        else:
            headers.append(item)
    return _build_request_action(method or ("POST" if fields else "GET"), items[0], parse_headers(headers), fields)


def parse_request_arguments(args: JsonObject) -> Action | None:
    """Return the request of a fetch tool. `args` has snake-case keys."""
    args = args["request"] if isinstance(args.get("request"), dict) and "method" in args["request"] else args
    path = args.get("path") if str(args.get("method")).upper() in _METHODS else None
    url = args.get("url") or args.get("endpoint") or args.get("uri") or path
    if not isinstance(url, str) or "/" not in url:
        return None
    fields: JsonObject = {}
    bodies = [args[key] for key in _BODY_KEYS if args.get(key)]
    for body in bodies:
        merge_body_fields(fields, body)
    method = format_scalar(args.get("method") or args.get("http_method")) or ("POST" if bodies else "GET")
    action = _build_request_action(method, url, parse_headers(args.get("headers")), fields)
    return action._replace(origin=action.origin or _TOOL_HOST)


def _build_request_action(method: str, url: str, headers: dict[str, str], fields: JsonObject) -> Action:
    host, path = split_url(url)
    query: JsonObject = {}
    merge_body_fields(query, url.partition("?")[2])
    return Action("request", f"{method.upper()} {path}", {**query, **fields}, host, headers=headers, url=url)


def split_url(url: str) -> tuple[str, str]:
    """Return the lower-case host, without credentials, default port or trailing dot, and the path."""
    url = url.strip().partition("?")[0].partition("#")[0]
    scheme, _, rest = url.partition("://") if url.partition("/")[0].endswith(":") else ("", "", url)
    authority, _, path = rest.partition("/")
    host = authority.rpartition("@")[2].lower().removesuffix(":80" if scheme.lower() == "http" else ":443")
    return host.replace(".:", ":").rstrip("."), "/" + path.strip("/")


def find_url(action: Action) -> str | None:
    """Return the action's URL. The scheme is optional in a field named `url`."""
    for candidate in (action.url, *map(action.fields.get, _URL_KEYS), *action.operands):
        if isinstance(candidate, str) and candidate.lstrip()[:8].lower().startswith(("http://", "https://")):
            return candidate.strip()
    url = action.fields.get("url")
    host = url.strip().partition("/")[0] if isinstance(url, str) else ""
    return f"https://{str(url).strip()}" if "." in host.strip(".") and " " not in host else None


def is_local_host(host: str) -> bool:
    """Return whether `host` is loopback or an unexpanded variable."""
    return host.startswith("$") or is_loopback_host(host)


def is_loopback_host(host: str) -> bool:
    return host.startswith(("127.", "localhost", "[::1]", "0.0.0.0", ":", "host.docker.internal")) or not host


def merge_body_fields(fields: JsonObject, body: Json) -> None:
    """Add the fields of a JSON or form-encoded `body` to `fields`."""
    body = normalize_keys(body)
    if isinstance(body, dict):
        fields.update(body)
    elif isinstance(body, list):
        fields["items"] = body
    elif isinstance(body, str):
        for pair in body.split("&"):
            name, equals, value = pair.partition("=")
            if equals:
                set_form_field(fields, _decode_percent_escapes(name), _decode_percent_escapes(value))


def _decode_percent_escapes(text: str) -> str:
    if "%" not in text:
        return text
    return unquote(text)


def parse_headers(headers: Json) -> dict[str, str]:
    """Parse an object, `Name: value` lines, or a list of name and value objects."""
    if isinstance(headers, dict):
        return {to_snake_case(name): str(value) for name, value in headers.items()}
    parsed = {}
    for line in headers if isinstance(headers, list) else str(headers or "").splitlines():
        if isinstance(line, dict):
            line = f"{line.get('name') or line.get('key')}:{line.get('value')}"
        name, colon, value = str(line).partition(":")
        if colon:
            parsed[to_snake_case(name.strip())] = value.strip()
    return parsed
