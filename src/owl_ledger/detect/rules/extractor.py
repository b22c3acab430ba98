"""Build payments from a matched rule, its call and its result."""

from decimal import Decimal
from functools import reduce
from typing import Final

from owl_ledger.detect.action import Action
from owl_ledger.detect.outcome.classifier import apply_outcome, classify_outcome, is_connection_failure
from owl_ledger.detect.outcome.declines import is_startup_failure
from owl_ledger.detect.outcome.keywords import Outcome
from owl_ledger.detect.parsing.amounts import UNITS, ParsedAmount, convert_to_major_units, parse_amount_literal
from owl_ledger.detect.parsing.fields import try_parse_json
from owl_ledger.detect.parsing.http_requests import split_url
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.parsing.references import find_output_hash
from owl_ledger.detect.protocols import evm
from owl_ledger.detect.registry.assets import USD_STABLECOINS, Asset, get_native_symbol, resolve_asset, split_pair
from owl_ledger.detect.registry.chains import resolve_chain
from owl_ledger.detect.rules.schema import Selectors
from owl_ledger.detect.rules.selectors import RuleContext, match_regex, split_amount_selector
from owl_ledger.model.money import EXACT, FIAT_DECIMALS, Money, to_decimal, to_major_units
from owl_ledger.model.payment import Payment
lazy from owl_ledger.detect.protocols.receipts import extract_receipt_payments, find_receipts, is_unpaid_challenge

_SELL_SIDES: Final = ("sell", "ask", "short")


def extract_expected_payments(context: RuleContext) -> tuple[Payment, ...]:
    return tuple(map(_build_payment, _split_legs(context)))


def extract_result_payments(context: RuleContext) -> list[Payment]:
    rule, output, legs = context.rule, context.output or Output(""), _split_legs(context)
    payments = list(map(_build_payment, legs))
    # Legs share their outcome unless an outcome selects from `leg`.
    is_per_leg = any(selector.startswith("leg") for _, selector, _ in rule.outcomes)
    outcomes = list(map(_select_outcome, legs)) if is_per_leg else [_select_outcome(context)] * len(legs)
    if rule.does == "request" and rule.announced and payments[0].tx_hash is None and outcomes[0] != "nothing":
        if find_receipts(output):
            return extract_receipt_payments(output, payments[0])
        if outcomes[0] is None and is_unpaid_challenge(output):
            return []
    default = _classify_default_outcome(context, output, payments[0]) if None in outcomes else "nothing"
    results = []
    for leg, payment, selected in zip(legs, payments, outcomes, strict=True):
        outcome = selected or default
        if rule.does == "trade" and outcome != "paid":  # A partial fill is less than the open order may yet spend.
            payment = payment._replace(amount=_build_payment(leg._replace(output=None)).amount)
        is_final = outcome in ("paid", "rejected") and (payment.tx_hash or payment.confirmation_id)
        if outcome != "nothing" and (rule.does != "lookup" or is_final):
            results.append(apply_outcome(payment, outcome))
    return results


def extract_unknown_operation(action: Action, expected: Payment, output: Output) -> Payment:
    """Only a rejection releases the reservation of an operation that no rule describes."""
    tx_hash = find_output_hash(output)
    outcome = classify_outcome(output, action.name, has_hash=tx_hash is not None)
    if outcome == "nothing" or (outcome in ("paid", "pending") and tx_hash is None):
        outcome = "silent"
    return apply_outcome(expected._replace(tx_hash=tx_hash), outcome)


def _select_outcome(context: RuleContext) -> Outcome | None:
    return next((outcome for outcome, *condition in context.rule.outcomes if context.is_satisfied(*condition)), None)


def _split_legs(context: RuleContext) -> list[RuleContext]:
    """A list gives a leg for each item. An object of payees and amounts gives one for each `key` and `value`."""
    value = next(context.select_values(context.rule.legs), None) if context.rule.legs else None
    value = try_parse_json(value) if isinstance(value, str) else value
    if isinstance(value, list) and "leg.key" in context.rule.payee:
        value = {key: amount for item in value if isinstance(item, dict) for key, amount in item.items()}
    if isinstance(value, dict):
        value = [{"key": key, "value": item} for key, item in value.items()]
    return [context._replace(leg=leg) for leg in value] if isinstance(value, list) and value else [context]


def _classify_default_outcome(context: RuleContext, output: Output, payment: Payment) -> Outcome:
    """Return the outcome where none of the rule's `outcomes` matches."""
    rule, action = context.rule, context.action
    if rule.does == "lookup" or not rule.announced:
        return "nothing"
    if action.form == "request" and is_connection_failure(output):
        return "rejected"
    if action.form == "request" and output.text.lstrip()[:9].lower().startswith(("<html", "<!doctype")):
        return "unknown"  # A gateway's error page.
    # A hash that came from the call, as an invoice's does, is no evidence of payment.
    has_hash = payment.tx_hash is not None and (payment.tx_hash in output.text or "reimage" in output.text)
    outcome = classify_outcome(output, action.name, has_hash=has_hash, is_script=rule.does == "request")
    if rule.otherwise is None:
        return outcome
    if not output.is_error and (output.http_status or 0) < 400 and outcome in ("paid", "pending", "silent", "nothing"):
        return rule.otherwise
    # A paid request prints the seller's response, so only the client's own error rejects the payment.
    is_client_error = (output.is_error and "insufficient" in output.text.lower()) or is_startup_failure(
        output.free_text, action.name
    )
    return "rejected" if outcome == "rejected" and (rule.does != "request" or is_client_error) else "unknown"


def _build_payment(context: RuleContext) -> Payment:
    rule, origin = context.rule, context.action.origin
    url, tx_hash = context.select_text(rule.url), context.select_text(rule.hash)
    seller = split_url(url)[0] if url and rule.does == "request" else None
    is_sandbox = context.action.form == "request" and rule.sandbox and match_regex(rule, rule.sandbox, origin)
    payment = Payment(
        kind="swap" if rule.does in ("swap", "trade") else "payment",
        chain=_select_chain(context),
        payee=context.select_text(rule.payee) or seller,
        service=context.select_text(rule.service) or seller,
        url=url or context.action.url,
        tx_hash=tx_hash if tx_hash and tx_hash.isalnum() and len(tx_hash) < 130 else None,
        confirmation_id=context.select_text(rule.confirmation),
        idempotency_key=context.select_text(rule.key),
        receipt_url=context.select_text(rule.receipt_url),
        test=bool(is_sandbox and origin.endswith(tuple(rule.domains) or "")) or context.is_any_satisfied(rule.test),
        charge=rule.charge,
    )
    if rule.transaction:
        return _apply_transaction(context, payment)
    if rule.does == "trade":
        return _apply_trade(context, payment)
    return _apply_amounts(context, payment, context.select_text(rule.currency), rule.amount, rule.cap)


def _apply_amounts(
    context: RuleContext, payment: Payment, asset_name: str | None, amounts: Selectors, caps: Selectors
) -> Payment:
    chain = payment.chain
    asset = resolve_asset(asset_name, chain) if asset_name else Asset()
    if asset.chain and (chain is None or asset.chain.startswith(f"{chain}-")):
        chain = asset.chain
    amount, currency = _select_amount(context, amounts, asset, chain)
    # A pay-per-request client that names no asset counts its cap in USDC.
    cap_asset = Asset("USDC", 6) if not asset_name and context.rule.does == "request" else asset
    cap, cap_currency = _select_amount(context, caps, cap_asset, chain)
    unparsed = amounts if cap is not None and cap_currency else (*amounts, *caps)
    return payment._replace(
        amount=amount,
        currency=currency,
        chain=chain,
        cap=Money(cap, cap_currency) if cap is not None and cap_currency else None,
        is_amount_ambiguous=amount is None
        and any(context.select_text((split_amount_selector(entry)[0][0],)) for entry in unparsed),
    )


def _apply_trade(context: RuleContext, payment: Payment) -> Payment:
    """A trade's amount is the asset given up: the quote currency of a buy, the base asset of a sell."""
    rule, pair = context.rule, context.select_text(context.rule.pair) or ""
    base, quote = split_pair(pair, context.select_text(rule.currency))
    if (context.select_text(rule.side) or "").lower().startswith(_SELL_SIDES):
        trade = _apply_amounts(context, payment, base, rule.quantity, ())
    else:
        trade = _apply_amounts(context, payment, quote, rule.amount, rule.cap)
    is_unbounded = trade.amount is None and trade.cap is None
    return trade._replace(chain=payment.chain, payee=payment.payee or pair or None, is_amount_ambiguous=is_unbounded)


def _apply_transaction(context: RuleContext, payment: Payment) -> Payment:
    values = (value for selector in context.rule.transaction for value in context.select_values(selector))
    transaction = evm.parse_transaction(next(values, None))
    if transaction is None:
        return payment._replace(is_amount_ambiguous=True)
    chain = resolve_chain(str(transaction.chain_id)) if transaction.chain_id else payment.chain
    transfer = None if transaction.value else evm.decode_transfer_calldata(transaction.data)
    asset = resolve_asset(transaction.to or "" if transfer else "native", chain)
    amount = convert_to_major_units(transfer.units if transfer else transaction.value, asset.decimals) or None
    return payment._replace(
        amount=amount,
        currency=asset.symbol if amount else None,
        chain=chain,
        payee=transfer.payee if transfer else transaction.to,
        is_amount_ambiguous=amount is None,
    )


def _select_chain(context: RuleContext) -> str | None:
    hints = [text for selector in context.rule.chain if (text := context.select_text((selector,)))]
    if not hints:
        return context.rule.default_chain or None
    is_evm = any(word.startswith("0x") for word in context.action.operands)
    literal_hints = (hint for hint in hints if not hint.startswith("$"))
    return resolve_chain(*literal_hints) or ("ethereum" if is_evm and "mainnet" in hints else None)


def _select_amount(
    context: RuleContext, entries: Selectors, asset: Asset, chain: str | None
) -> tuple[Decimal | None, str | None]:
    """Return the amount and currency of the first entry that has a value other than zero."""
    for entry in entries:
        terms, operator, unit = split_amount_selector(entry)
        values = [next(context.select_values(term), None) for term in terms]
        if values[0] is None or (operator == "*" and None in values):
            continue
        literals = [parse_amount_literal(value) for value in values if value is not None]
        if not all(literals):
            return None, asset.symbol
        parsed = list(filter(None, literals))
        total = reduce(EXACT.multiply if operator == "*" else EXACT.add, (literal.value for literal in parsed))
        if total:
            literal = ParsedAmount(total, parsed[0].currency, all(literal.is_integer for literal in parsed))
            amount, currency = _convert_amount(context, literal, unit, asset)
            return to_decimal(amount), get_native_symbol(chain) if currency == "native" else currency
    return None, asset.symbol


def _convert_amount(
    context: RuleContext, literal: ParsedAmount, unit: str, asset: Asset
) -> tuple[Decimal | None, str | None]:
    if literal.currency is not None:  # "$5" is 5 of a USD stablecoin, and 5 USD of any other asset.
        is_stablecoin = literal.currency == "USD" and asset.symbol in USD_STABLECOINS
        return literal.value, asset.symbol if is_stablecoin else literal.currency
    if unit == "major" or unit in FIAT_DECIMALS:
        return literal.value, asset.symbol if unit == "major" else unit
    if unit in UNITS:
        symbol, exponent = UNITS[unit]
        return to_major_units(literal.value, exponent), symbol
    decimals = asset.decimals
    if unit == "minor":
        overrides = (
            exponent for codes, exponent in context.rule.decimals if codes == "*" or asset.symbol in codes.split()
        )
        decimals = next(overrides, FIAT_DECIMALS.get(asset.symbol or ""))
    return convert_to_major_units(literal.value, decimals) if literal.is_integer else None, asset.symbol
