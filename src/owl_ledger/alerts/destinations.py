"""Alert destinations, which are apprise URLs. Only the scheme is displayed: any other part may be a secret."""

from functools import partial
from threading import Lock
from typing import Final

lazy from apprise import Apprise, AppriseAsset

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import operation
from owl_ledger.ledger.settings import compute_destination_id, mask_destination
from owl_ledger.ledger.settings_editor import update_setting
from owl_ledger.model.errors import InvalidInputError, NotFoundError
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.timestamps import format_timestamp
lazy from owl_ledger.alerts.outbox import DeliveryQueue, load_outbox
lazy from owl_ledger.ledger.threads import run_in_thread

MAX_DESTINATIONS: Final = 20
_TEST_MESSAGE: Final = ("Owl Ledger test", "Alerts reach this address.")
_MAX_URL_LENGTH: Final = 4000
_INVALID_URL_MESSAGE: Final = (
    "That is not an address that apprise can send to. Write it like ntfys://TOPIC, tgram://TOKEN/CHAT or "
    "jsons://HOST/PATH for a webhook; https://github.com/caronc/apprise lists every service."
)
_plugin_lock = Lock()  # apprise's plugin discovery on first use is not thread-safe.


@operation("owner", name="add_destination")
def add_destination(context: LedgerContext, url: str) -> str:
    """Add the apprise URL `url`. Return its masked form."""
    url = url.strip()
    create_notifier(url)

    def append_url(_: object) -> list[str]:
        urls = list(dict.fromkeys((*context.load_settings().alert_urls, url)))
        if len(urls) > MAX_DESTINATIONS:
            raise InvalidInputError(f"There are {MAX_DESTINATIONS} alert addresses already, which is the limit.")
        return urls

    update_setting(context, "alert_urls", append_url)
    return mask_destination(url)


@operation("owner", name="remove_destination")
def remove_destination(context: LedgerContext, name: str) -> str:
    """Remove the destination whose id or URL is `name`, and drop its queued messages."""
    url = _find_destination_url(context, name)
    update_setting(context, "alert_urls", lambda urls: [other for other in urls if other != url])
    return mask_destination(url)


def _find_destination_url(context: LedgerContext, name: str) -> str:
    for url in context.load_settings().alert_urls:
        if name.strip() in (url, compute_destination_id(url)):
            return url
    raise NotFoundError("No alert address has that id. `owl alerts list` shows each one's.")  # `name` may be a secret.


@operation("viewer", name="list_destinations")
def list_destinations(context: LedgerContext) -> list[JsonObject]:
    queues, rows = load_outbox(context.home).queues, []
    for url in context.load_settings().alert_urls:
        queue = queues.get(compute_destination_id(url), DeliveryQueue())
        rows.append(
            {
                "id": compute_destination_id(url),
                "address": mask_destination(url).partition(" ")[0],
                "waiting": len(queue.pending),
                "last_sent": queue.last_sent and format_timestamp(queue.last_sent),
                "error": queue.error,
            }
        )
    return rows


@operation("owner", name="send_test")
def send_test_alert(context: LedgerContext, name: str = "") -> dict[str, str | None]:
    """Send a test message to the destination `name`, or to all. Return each masked URL with its error or None."""
    urls = (_find_destination_url(context, name),) if name else context.load_settings().alert_urls
    if not urls:
        raise NotFoundError("There is no alert address yet. Add one with `owl alerts add URL`.")
    futures = {
        mask_destination(url): run_in_thread(partial(send_notification, url, *_TEST_MESSAGE, urgent=False))
        for url in urls
    }
    return {name: future.result() for name, future in futures.items()}


def create_notifier(url: str) -> Apprise:
    with _plugin_lock:
        asset = AppriseAsset(app_id="Owl Ledger", app_desc="Owl Ledger", async_mode=False, interpret_emojis=False)
        is_valid = len(url) <= _MAX_URL_LENGTH and url.isprintable()
        service = Apprise.instantiate(url, asset=asset) if is_valid else None
        # Treat any other HTTP URL as a webhook, unless it has a query: apprise would parse that as options.
        if service is None and is_valid and url.startswith(("http://", "https://")) and "?" not in url:
            service = Apprise.instantiate(url.replace("http", "json", 1), asset=asset)
    if service is None:
        raise InvalidInputError(_INVALID_URL_MESSAGE)
    return Apprise(service, asset=asset)


def send_notification(url: str, title: str, body: str, *, urgent: bool) -> str | None:
    """Send plain text and return an error message or None. The service's own error may contain the secret."""
    try:
        notifier = create_notifier(url)
    except InvalidInputError:
        return "apprise can't use this address"
    is_sent = notifier.notify(body, title, notify_type="warning" if urgent else "info", body_format="text")
    return None if is_sent else "it could not be reached, or refused the message"
