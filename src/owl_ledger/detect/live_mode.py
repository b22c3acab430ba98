"""Decide test mode, which exempts a payment from budgets. A live network in the result overrides the call."""

from typing import Final

from owl_ledger.detect.action import Detection
from owl_ledger.detect.parsing.fields import format_scalar
from owl_ledger.detect.parsing.identifiers import contains_any
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.registry.chains import CHAINS, is_testnet, resolve_chain
from owl_ledger.model.payment import Payment
lazy from owl_ledger.detect.protocols.receipts import find_receipts

_TEST_WORDS: Final = ("sepolia", "devnet", "testnet", "amoy", "fuji", "holesky", "hoodi", "signet", "regtest")
_NETWORK_KEYS: Final = ("chain_id", "caip2", "network", "network_id", "cluster")
_FAMILY_KEYS: Final = ("chain", "blockchain", "chain_name")


def resolve_test_mode(payment: Payment, output: Output | None, detection: Detection) -> Payment:
    """The chain of a heuristic detection may come from a name or an ignored flag, so it needs the result's support."""
    if is_testnet(payment.chain) and not payment.test:
        is_from_result = not any(leg.chain for leg in detection.expected[:1])
        is_confirmed = output is not None and (is_from_result or _has_testnet_evidence(output))
        payment = payment._replace(test=is_confirmed or not detection.is_inferred)
    if output is None or not (payment.test or is_testnet(payment.chain)):
        return payment
    nodes = [*find_receipts(output), *(node for _, node in output.payment_nodes[:20])]
    if any(node.get("livemode") is False or node.get("testnet") is True for node in nodes):
        return payment
    networks, families = (
        [text for node in nodes for key in keys if (text := format_scalar(node.get(key)))]
        for keys in (_NETWORK_KEYS, _FAMILY_KEYS)
    )
    chain = resolve_chain(*networks, *families)
    if is_testnet(chain) or any(is_testnet(network.lower()) for network in networks):
        return payment
    # A provider's sandbox uses live chain names, and "solana" or "ethereum" alone may name a chain family.
    is_named = chain in CHAINS and chain != "lightning" and (bool(networks) or not _is_chain_family(chain))
    if is_named and (is_testnet(payment.chain) or payment.tx_hash):
        return payment._replace(chain=chain, test=False)
    if any("mainnet" in network.lower() for network in networks) or any(node.get("livemode") is True for node in nodes):
        return payment._replace(chain=chain or (None if is_testnet(payment.chain) else payment.chain), test=False)
    return payment


def _has_testnet_evidence(output: Output) -> bool:
    networks = (format_scalar(node.get(key)) for _, node in output.payment_nodes[:20] for key in _NETWORK_KEYS)
    has_test_word = contains_any(output.text[:20_000].lower(), _TEST_WORDS)
    return has_test_word or any(is_testnet(resolve_chain(network)) for network in networks if network)


def _is_chain_family(chain: str) -> bool:
    return chain == "ethereum" or CHAINS[chain].id is None
