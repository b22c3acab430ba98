"""A fast decoder for jobs that read every entry. msgspec is too slow to import on a hook's path."""

from decimal import Decimal
from typing import Any, Final

import msgspec

from owl_ledger.model.json_codec import decode_stored_json

_decode: Final = msgspec.json.Decoder(dict, float_hook=Decimal).decode


def decode_entry(body: str) -> Any:
    try:
        return _decode(body)
    except msgspec.DecodeError:  # msgspec rejects an escaped lone surrogate, which `encode_json` can write.
        return decode_stored_json(body)
