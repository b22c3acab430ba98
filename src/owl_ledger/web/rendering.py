"""The Jinja environment. Autoescaping is on."""

from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.responses import HTMLResponse

from owl_ledger.model import record
from owl_ledger.model.leg_summary import get_payee_name, sort_legs, sum_legs
from owl_ledger.model.policy import SCOPE_NAMES
from owl_ledger.reports.conversion import describe_rates
from owl_ledger.reports.formatting import BUCKET_LABELS, VIOLATION_LABELS, format_status
from owl_ledger.web import chart, formatting


def render_inline_code(text: str) -> Markup:
    """Wrap backquoted spans in <code>. Markup's `join` and `format` escape their arguments."""
    spans = enumerate(text.split("`"))
    return Markup().join(Markup("<code>{}</code>").format(span) if index % 2 else span for index, span in spans)


def encode_query(**parameters: object) -> str:
    return urlencode(parameters, errors="replace")


_FUNCTIONS = (
    *(render_inline_code, encode_query, format_status, chart.compute_percent),
    *(get_payee_name, sort_legs, sum_legs, describe_rates, formatting.get_item_version),
    *(record.get_currency, record.get_section, record.get_service_name, record.get_bucket),
    *(formatting.split_amount, formatting.get_status_style, formatting.validate_http_url),
    *(formatting.build_payment_path, formatting.format_line, formatting.abbreviate_identifier),
    *(formatting.format_count, formatting.summarize_arguments, formatting.format_json, formatting.format_result),
)
_ENVIRONMENT = Environment(
    loader=PackageLoader("owl_ledger.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_ENVIRONMENT.filters.update({function.__name__: function for function in _FUNCTIONS})
_ENVIRONMENT.globals.update({function.__name__: function for function in _FUNCTIONS})
_ENVIRONMENT.globals.update(SCOPE_NAMES=SCOPE_NAMES, BUCKET_LABELS=BUCKET_LABELS, VIOLATION_LABELS=VIOLATION_LABELS)


def render_template(template: str, status: int, **values: Any) -> HTMLResponse:
    text = _ENVIRONMENT.get_template(template).render(status=status, **values)
    return HTMLResponse(text.encode(errors="backslashreplace"), status)
