"""Map the tokens of a tool or command name to an action type."""

from functools import lru_cache
from typing import Final, Literal, NamedTuple

from owl_ledger.detect.parsing.identifiers import make_word_set

NameTokens = tuple[str, ...]
ActionType = Literal[
    "pay",
    "swap",
    "request",  # Fetches a resource, and pays if challenged.
    "refund",  # Requests a refund to the owner.
    "grant",
    "look",  # Reads earlier payments.
    "finish",  # May complete a payment that another call started; only the result shows it.
    "other",  # Not a payment.
    "unclear",
]


class NameClassification(NamedTuple):
    action_type: ActionType
    is_certain: bool = False  # If False, the arguments must also contain payment fields.
    keyword: str = ""  # The token that determined the type.


_NON_PAYMENT: Final = NameClassification("other", True)
_READ_VERBS: Final = make_word_set(
    """get list ls read fetch search find query check view show describe lookup look retrieve inspect track watch wait
    poll monitor scan count browse export download print"""
)
_NON_PAYMENT_VERBS: Final = make_word_set(
    """estimate quote simulate preview dry dryrun validate decode parse calculate calc compute prepare build draft
    encode generate receive cancel void delete remove update edit set save store record log write append import
    configure config init setup analyze analyse explain summarize compare format resolve categorize reconcile
    report reject decline dispute enable disable test mock share invite notify reply think plan suggest recommend
    discover faucet claim redeem unstake unwrap revoke modify rename upload mark assess evaluate seed migrate
    makemigrations should can is has recent latest onramp emulate return unlock impact prebook whatif
    match classify screen insert forecast render deploy migration loaddata archive freeze unfreeze reveal"""
)
# These exclude a payment at any position in a name.
_EXCLUDED_WORDS: Final = make_word_set(
    "backtest backtesting signal signals score simulator calculator webhook webhooks benchmark"
)
_CERTAIN_PAYMENT_VERBS: Final = make_word_set(
    "pay purchase buy checkout payout donate remit disburse sendpayment payinvoice keysend"
)
_PAYMENT_VERBS: Final = make_word_set(
    """send transfer withdraw charge tip zap wire spend book order fund topup top recharge reload deposit stake settle
    repay renew subscribe reimburse refund capture airdrop distribute disperse multisend move bid bet hire rent melt
    cashout offramp"""
)
# Payment verbs that seldom mean anything else.
FINANCIAL_VERBS: Final = make_word_set(
    "settle reimburse repay cashout topup recharge withdraw refund payroll stake bet offramp invest"
)
_SWAP_VERBS: Final = make_word_set("swap trade bridge sell exchange convert")
# Verbs that pay only with a noun that does: `create_payout`, `execute_swap`.
_CREATE_VERBS: Final = make_word_set("create new start post initiate add")
_COMMIT_VERBS: Final = make_word_set(
    "complete confirm finalize authorize approve submit execute exec run accept release"
)
_INVOKE_VERBS: Final = make_word_set("call invoke do perform process manage")
_GENERIC_VERBS: Final = (
    _CREATE_VERBS | _COMMIT_VERBS | _INVOKE_VERBS | make_word_set("make place issue schedule trigger broadcast take")
)

_PAYMENT_NOUNS: Final = make_word_set(
    "payment payments payout payouts purchase withdrawal remittance disbursement donation"
)
_MOVEMENT_NOUNS: Final = make_word_set(
    """transfer transfers charge charges refund refunds transaction transactions tx txn order orders booking bookings
    withdrawals purchases donations disbursements checkout ach wire topup deposit bet escrow contract"""
)
_MONEY_WORDS: Final = make_word_set(
    """money funds cash crypto coin coins sats satoshis lightning onchain erc20 erc spl native stablecoin usdc usdt dai
    eth ether sol btc bitcoin xrp xlm hbar trx bnb avax usd eur gbp ach sepa pix upi mpesa airtime"""
)
_RAIL_WORDS: Final = _MONEY_WORDS | make_word_set("wallet token tokens solana evm asset assets")
CANCEL_VERBS: Final = make_word_set("cancel void")
METERED_WORDS: Final = make_word_set("x402 l402 v402 x402curl mpp 402 paid autopay paywall paywalled")
FETCH_WORDS: Final = make_word_set("fetch request call http curl x402curl invoke api url resource endpoint")
# With a payment keyword, these indicate payment metadata.
_METADATA_NOUNS: Final = make_word_set(
    """history status statuses quote quotes estimate preview simulation details info list log logs report summary stats
    limits fee fees rate rates price prices link links url qr method methods option options reminder notification
    receipt receipts config settings policy schema template instructions help docs request requests session page button
    plan routes route pairs eligibility requirements challenge header signature lookup search get validate validation
    dryrun dry unsigned data params calculator intent intents mandate credential stub slip recipient recipients
    beneficiary terms domains volume ratio"""
)
_NON_MONEY_NOUNS: Final = make_word_set(
    """email mail message messages sms chat text file files folder document doc agent agents human ownership issue
    ticket call branch git repo repository code key keys event invite invitation invoice invoices feedback
    comment domain nft nfts image photo note task memory channel dm tweet page webpage web sql database todo calendar
    contact customer product coupon otp input command response prompt conversation playback"""
)
# Without a verb, these indicate an accounting entry.
_BOOKKEEPING_NOUNS: Final = make_word_set("expense expenses income entry entries journal bookkeeping accounting")
# Objects that carry an amount or a payment method and whose creation moves no money.
_RECORD_NOUNS: Final = _BOOKKEEPING_NOUNS | make_word_set(
    """invoice invoices bill bills product products plans coupon coupons discount discounts budget budgets alert alerts
    deal deals opportunity opportunities lead leads event events customer customers contact contacts cart carts item
    items goal goals rule rules offers listing listings address addresses vendor vendors account
    accounts counterparty counterparties beneficiaries message messages sms email mail metric metrics records row rows
    work sales holding holdings inventory stock variant variants user users profile profiles subscriber file files
    quotation quotations authorization initialize initialise thresholds shipment shipments checkout rates
    sql airdrop note notes ticket tasks columns doc document pdf agreement agreements proposal proposals certificate
    certificates fixture fixtures audience audiences segment segments"""
)
_ATTRIBUTE_NOUNS: Final = make_word_set("success failure state key tracking total qrcode tags balance limit")
_REQUEST_NOUNS: Final = make_word_set("intent intents request requests session sessions")
# These exclude a payment only as a name's verb or its last noun: `send_check`, `buy_data`, `place_option_order`.
_AMBIGUOUS_WORDS: Final = _REQUEST_NOUNS | make_word_set(
    "check print generate redeem unlock data option plan route price quote quotes mandate credential recipients"
)
_ACTION_VERBS: Final = _GENERIC_VERBS | make_word_set(
    "send use provision book reserve register request mint open generate unlock replace"
)
_STRONG_WORDS: Final = FINANCIAL_VERBS | make_word_set(
    """pay buy purchase donate remit disburse payout payouts withdrawal withdrawals refunds disbursement disbursements
    remittance remittances topups recharges payrun payruns payrolls pix ach sepa escrow charges purchases redemptions
    buys"""
)
# These need a verb: `answer_card` and `flag_transaction` move no money.
_WEAK_NOUNS: Final = make_word_set(
    "card cards transaction transactions tx reward rewards credit credits payment payments"
)
_WEAK_WORDS: Final = make_word_set(
    """bonus bonuses billpayment delegate
    payment payments transfer transfers send order orders reorder charge charges capture captures debit debits
    deposit deposits fund funds funding card cards credit credits book subscribe renew swap trade trades sell bets wager
    transaction transactions tx redeem reward rewards gift giftcard giftcards voucher vouchers airtime money wire wires
    reversal reversals purchases donation donations sponsor tip load spend billing liquidity long short route
    checkout"""
)
_SUFFIXES: Final = make_word_set(
    "tool action v1 v2 v3 async now intent intents session sessions quote batch transaction tx"
)
_GRANT_NOUNS: Final = make_word_set("allowance permit spender delegation")
# Tokens after one of these are not the verb's object: `send_to_email`, `swap_with_quote`.
_PREPOSITIONS: Final = make_word_set("to with via by for from using on")
_ALSO_NOUNS: Final = make_word_set("order book fund request quote check transfer deposit rent tip bet")
# Metadata nouns that are valid objects of these verbs: `pay_quote`.
_PAYABLE_OBJECTS: Final = {
    "pay": make_word_set("request link quote fee fees url intent recipient recipients beneficiary"),
    "capture": make_word_set("intent intents"),
    "refund": make_word_set("intent intents"),
}
_CERTAIN_OBJECTS: Final = {
    "charge": make_word_set("card customer user account"),
    "refund": make_word_set("order orders charge charges customer transaction transactions"),
    "capture": make_word_set("order charge authorization"),
    "send": make_word_set("transaction tx transfer"),
    "fund": make_word_set("transfer"),
    "broadcast": make_word_set("transaction tx"),
    "submit": make_word_set("transaction tx order swap trade"),
    "place": make_word_set("order bet"),
    "confirm": make_word_set("order transfer swap trade booking"),
    "execute": make_word_set("order transfer swap trade"),
    "approve": make_word_set("transfer"),
    "finalize": make_word_set("transfer"),
}


@lru_cache(maxsize=2048)
def classify_name(words: NameTokens) -> NameClassification:
    """Classify by the first verb, or by each verb of a conjunction: `quote_and_swap`."""
    if not _EXCLUDED_WORDS.isdisjoint(words):
        return _NON_PAYMENT
    for conjunction in ("and", "then"):
        if conjunction in words[1:-1]:
            index = words.index(conjunction, 1)
            classifications = classify_name(words[:index]), classify_name(words[index + 1 :])
            paying = [item for item in classifications if item.action_type in ("pay", "swap", "request")]
            return max(paying, key=lambda item: item.is_certain, default=classifications[1])
    if _is_metered(words):
        return NameClassification("request", True)
    for index, word in enumerate(words):
        if classification := _classify_verb(word, words[:index], words[index + 1 :]):
            return classification
    is_metadata = not _METADATA_NOUNS.isdisjoint(words)
    if noun := _find_payment_noun(words):
        return NameClassification("look") if is_metadata else NameClassification("pay", keyword=noun)
    if "history" in words:
        return NameClassification("look")
    if is_metadata or "balance" in words:
        return _NON_PAYMENT
    return NameClassification("other" if has_non_payment_noun(words) else "unclear")


def _is_metered(words: NameTokens) -> bool:
    has_payment_marker = not METERED_WORDS.isdisjoint(words) or words[-2:] == ("with", "payment")
    return has_payment_marker and is_plain_fetch(words) and (not FETCH_WORDS.isdisjoint(words) or "pay" in words)


def is_write_operation(words: NameTokens) -> bool:
    """Return whether no word says that the operation reads, prepares, cancels or describes something."""
    others = set(words) - {"request", "requests", "session", "sessions", "rates", "domains"}
    return all(map(others.isdisjoint, (_READ_VERBS, _NON_PAYMENT_VERBS, _METADATA_NOUNS, _EXCLUDED_WORDS)))


@lru_cache(maxsize=2048)
def is_mutation(words: NameTokens) -> bool:
    """Return whether the name neither reads, prepares nor edits, and its object is not a mere record."""
    if "add" in words and not {"cart", "basket", "bag", "list", "wishlist"}.isdisjoint(words):
        return False
    words = _get_main_clause(words)
    nouns = [word for word in words if word not in _GENERIC_VERBS]
    # Beside an action verb, a metadata noun matters only as the object: `place_option_order`.
    others = (
        set(words)
        - _AMBIGUOUS_WORDS
        - (_METADATA_NOUNS - _NON_PAYMENT_VERBS - _READ_VERBS if has_action_verb(words) else set())
    )
    if not words or words[0] in ("check", "print", "quote") or not is_write_operation(tuple(others)):
        return False
    if not (_REQUEST_NOUNS | {"link", "links"}).isdisjoint(words) and not {"payment", "money", "funds"}.isdisjoint(
        words
    ):
        return False  # It asks another party to pay.
    head = "qrcode" if nouns[-2:] == ["qr", "code"] else nouns[-1] if nouns else ""
    if head in _ATTRIBUTE_NOUNS:  # `top_up_balance`, `increase_card_limit`, but not `payout_balance`.
        return head in ("balance", "limit") and words[0] in ("top", "topup", "add", "fund", "increase", "recharge")
    if head in _METADATA_NOUNS and head not in _REQUEST_NOUNS | {"mandate", "credential"}:
        return head in _AMBIGUOUS_WORDS and not {"buy", "purchase", "send", *_COMMIT_VERBS}.isdisjoint(words)
    if head in _RECORD_NOUNS:  # `pay_invoice`, `approve_bill`
        return not (_STRONG_WORDS | {"approve", "schedule", "order", "gift"}).isdisjoint(words[:2])
    is_document = head in ("order", "orders") and not {"purchase", "sales", "work"}.isdisjoint(nouns[-2:])
    is_entry = "add" in words and not {"transaction", "transactions", "spend", "payment"}.isdisjoint(words)
    return not (is_document or is_entry or words == ("deposit", "check")) and _BOOKKEEPING_NOUNS.isdisjoint(words)


def _get_main_clause(words: NameTokens) -> NameTokens:
    """Return the last conjunct without a prepositional phrase: `place_order` of `quote_and_place_order_for_cart`."""
    start = max((index + 1 for index, word in enumerate(words[:-1]) if word in ("and", "then")), default=0)
    return words[start : start + 1] + _get_direct_objects(words[start + 1 :])


@lru_cache(maxsize=2048)
def weigh_payment_words(words: NameTokens) -> int:
    """Return 2 for words that seldom have another meaning, 1 for one that may, and 0 for none."""
    # `wallet_transfers`, `open_orders`
    is_listing = _ACTION_VERBS.intersection(words) <= {"open"} and (words[-1].endswith("s") or "by" in words)
    if is_listing or (words[0] in ("order", "close") and "card" in words):
        return 0
    nouns = [word for word in _get_main_clause(words) if word not in _GENERIC_VERBS]
    is_new_order = nouns[-1:] in (["order"], ["orders"]) and (has_action_verb(words) or words[0] in ("market", "limit"))
    is_commit = not _COMMIT_VERBS.isdisjoint(words) and not (
        _PAYMENT_NOUNS | {"sale", "trade", "swap", "quote", "quotes"}
    ).isdisjoint(words)
    is_purchase = len(words) > 1 and words[0] in ("order", "rent", "hire")
    if is_new_order or is_commit or is_purchase or not _STRONG_WORDS.isdisjoint(words) or {"top", "up"} <= set(words):
        return 2
    has_verb = has_action_verb(words) or not (_WEAK_WORDS - _WEAK_NOUNS).isdisjoint(words)
    is_credit_note = nouns[-2:] in (["vendor", "credit"], ["store", "credit"])
    return int(
        has_verb and not _WEAK_WORDS.isdisjoint(words) and not has_non_payment_noun(words) and not is_credit_note
    )


def has_action_verb(words: NameTokens) -> bool:
    return not _ACTION_VERBS.isdisjoint(words)


def has_non_payment_noun(words: NameTokens) -> bool:
    return not (_NON_MONEY_NOUNS.isdisjoint(words) and _BOOKKEEPING_NOUNS.isdisjoint(words))


def has_payment_noun(words: NameTokens) -> bool:
    return _find_payment_noun(words) is not None or not {"invoice", "receipt", "history", "status"}.isdisjoint(words)


def has_read_verb(words: NameTokens) -> bool:
    return not _READ_VERBS.isdisjoint(words) or "sql" in words


def is_plain_fetch(words: NameTokens) -> bool:
    """Return whether no token indicates inspection, preparation or reporting."""
    others = set(words) - FETCH_WORDS
    return (
        others.isdisjoint(_READ_VERBS) and others.isdisjoint(_NON_PAYMENT_VERBS) and others.isdisjoint(_METADATA_NOUNS)
    )


def _find_payment_noun(words: NameTokens) -> str | None:
    return next((word for word in reversed(words) if word in _PAYMENT_NOUNS or word in _MOVEMENT_NOUNS), None)


def _get_direct_objects(after: NameTokens) -> NameTokens:
    return next((after[:index] for index, word in enumerate(after) if word in _PREPOSITIONS), after)


def _classify_verb(verb: str, before: NameTokens, after: NameTokens) -> NameClassification | None:
    if verb in _READ_VERBS or (verb == "verify" and "otp" not in after and not _find_payment_noun(after)):
        return NameClassification("look") if _find_payment_noun(before + after) or "invoice" in after else _NON_PAYMENT
    if verb == "verify":
        return NameClassification("look") if "payment" in after else NameClassification("finish", keyword=verb)
    if verb in ("request", "claim", "return") and ("refund" in after or after == ("order",)):
        return NameClassification("refund", True, verb)
    if verb == "request":
        is_outgoing = not {"payout", "withdrawal", "withdraw", "transfer", "send"}.isdisjoint(after[:1])
        return (
            NameClassification("pay", False, verb)
            if is_outgoing
            else NameClassification("other" if after else "unclear")
        )
    if verb == "sign":
        return NameClassification("grant", not {"transaction", "tx", "typed", "permit", "psbt"}.isdisjoint(after), verb)
    if verb in ("approve", "increase", "grant", "set") and not _GRANT_NOUNS.isdisjoint(after):
        return NameClassification("grant", True, verb)
    if verb in CANCEL_VERBS and _find_payment_noun(before + after) in (
        *_PAYMENT_NOUNS,
        "transfer",
        "transfers",
        "charge",
    ):
        return NameClassification("look", keyword=verb)
    if verb in _NON_PAYMENT_VERBS and (verb, *after) != ("write", "contract"):
        return _NON_PAYMENT
    if verb in _CERTAIN_PAYMENT_VERBS or verb in _PAYMENT_VERBS or verb in _SWAP_VERBS:
        return _classify_payment_verb(verb, before, after)
    return _classify_generic_verb(verb, before, _get_direct_objects(after)) if verb in _GENERIC_VERBS else None


def _classify_payment_verb(verb: str, before: NameTokens, after: NameTokens) -> NameClassification | None:
    objects = _get_direct_objects(after)
    # This token may be a product name or a noun before the actual verb: `pay_get_balance`, `payout_create`.
    if (
        objects
        and objects[0] not in _ALSO_NOUNS
        and (next_classification := _classify_verb(after[0], (*before, verb), after[1:]))
    ):
        return next_classification
    is_metadata = not _METADATA_NOUNS.isdisjoint(set(objects) - _PAYABLE_OBJECTS.get(verb, frozenset()))
    if is_metadata or objects == ("book",) or (verb, *after) == ("pay", "balance"):
        return NameClassification("look")
    others = {*before, *after}
    has_money_noun = not _PAYMENT_NOUNS.isdisjoint(objects) or not _MONEY_WORDS.isdisjoint(others)
    has_non_money_object = (
        verb in ("send", "transfer", "move") and not has_money_noun and not _NON_MONEY_NOUNS.isdisjoint(objects)
    )
    if has_non_money_object or "git" in others:
        return NameClassification("other")
    if verb in _SWAP_VERBS:
        return NameClassification("swap", verb in ("swap", "bridge") and not _RAIL_WORDS.isdisjoint(others), verb)
    is_certain = (
        verb in _CERTAIN_PAYMENT_VERBS
        or not _PAYMENT_NOUNS.isdisjoint(objects)
        or (has_money_noun and verb in ("send", "transfer", "wire", "tip"))
        or not _CERTAIN_OBJECTS.get(verb, frozenset()).isdisjoint(objects)
    )
    return NameClassification("pay", is_certain, verb)


def _classify_generic_verb(verb: str, before: NameTokens, objects: NameTokens) -> NameClassification:
    if verb == "create" and objects == ("payment", "intent"):
        return NameClassification("finish")  # Some tools confirm it in the same step.
    nouns = {*before[-2:], *objects} - ({"quote", "intent", "intents", "session"} if verb in _COMMIT_VERBS else set())
    if not _METADATA_NOUNS.isdisjoint(nouns) or not is_plain_fetch(tuple(nouns.intersection(objects))):
        return _NON_PAYMENT
    is_paired = not _CERTAIN_OBJECTS.get(verb, frozenset()).isdisjoint(nouns)
    noun = _find_payment_noun((*before[-2:], *objects))
    if noun is None and not _SWAP_VERBS.isdisjoint(nouns):
        return NameClassification("swap", is_paired, "swap")
    if noun in ("order", "orders", "checkout") and verb in _CREATE_VERBS:
        return NameClassification("pay", False, "order")  # A later call usually pays for a shop order.
    if verb == "broadcast" and not objects:
        return NameClassification("pay", False, verb)
    if verb == "add":
        return (
            NameClassification("pay", False, "fund")
            if nouns & {"funds", "credit", "credits", "money"}
            else NameClassification("other")
        )
    if noun is not None:
        is_certain = noun in _PAYMENT_NOUNS or noun in ("refund", "checkout") or (noun, verb) == ("charge", "create")
        rest = objects[objects.index(noun) + 1 :] if noun in objects else ()  # Excludes `make_payment_controller`.
        return NameClassification("pay", is_paired or (is_certain and _SUFFIXES.issuperset(rest)), noun)
    for word in (*objects[-1:], *before[-1:]):
        if word in _PAYMENT_VERBS or word in _CERTAIN_PAYMENT_VERBS:
            return NameClassification("pay", word in _CERTAIN_PAYMENT_VERBS and word in objects, word)
    if not _NON_MONEY_NOUNS.isdisjoint(nouns - {"code", "command", "otp"}):
        return NameClassification("other")
    if verb in _COMMIT_VERBS:
        return NameClassification("finish", keyword=verb)
    return NameClassification("unclear" if verb in _INVOKE_VERBS or not objects else "other", keyword=verb)
