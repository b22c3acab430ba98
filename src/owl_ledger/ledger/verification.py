"""`owl verify`. It opens the database read-only, so it never creates or repairs a ledger."""

import os
from contextlib import suppress
from typing import Final, NamedTuple

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import operation
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import JsonObject, decode_json, encode_json
from owl_ledger.store.audit.problems import Problem
from owl_ledger.store.files import write_atomically
from owl_ledger.store.home import Home
lazy from owl_ledger.ledger.maintenance import report_verification_failure
lazy from owl_ledger.proof.note import Verifier
lazy from owl_ledger.store.audit.runner import AuditResult, TrustedInputs, audit_ledger
lazy from owl_ledger.store.audit.target import AuditTarget

_LAST_VERIFICATION_FILE: Final = "verified.json"
_REPAIR: Final = "The signed entries are intact. Run `owl repair` to rebuild the rest from them."
_ARCHIVE: Final = "The ledger itself is intact. Put back a good copy of the archive, or keep this one elsewhere."
_RESTORE: Final = (
    "No repair can undo this, and totals may be wrong. Move the ledger's home aside as evidence, "
    "bring back a backup with `owl restore FILE`, and compare it with your providers' statements."
)
_UNSIGNED: Final = (
    "They were recorded while the signing key was missing, or else forged. Compare them with your providers' "
    "statements. If they are real, `owl repair --accept-unsigned` signs them, and the ledger keeps a note of that."
)
_TRUSTED_INPUT_MISMATCH: Final = (
    f"If what you gave is from this ledger, and unchanged, the ledger was tampered with. {_RESTORE}"
)
_KEY: Final = (
    "If you have the original signing.key and signing.pub, put them back and verify again. "
    "Without them, move the ledger's home aside as evidence, and bring back a backup with `owl restore FILE`."
)


class VerificationResult(NamedTuple):
    """Field names are the keys of `owl verify --json`."""

    valid: bool
    problems: list[Problem]  # Unrepairable problems first.
    advice: str | None
    entries: int
    unsigned: int  # Entries after the checkpoint.
    broken_at: int | None  # Index of the mirror's first line that breaks the hash chain or differs from the ledger.
    total: int  # Payments, excluding amendments.
    key: str | None
    can_sign: bool
    repairs: list[JsonObject]  # Every `repair` entry.


class LastVerification(NamedTuple):
    at: str
    valid: bool
    entries: int
    problem: str | None


@operation("viewer", name="verify", is_slow=True)
def verify_ledger(
    context: LedgerContext, key: str | None = None, checkpoints: tuple[str, ...] = ()
) -> VerificationResult:
    """Run all checks. `key` pins the verifier key, and `checkpoints` are notes that the ledger must extend."""
    result = verify_local_ledger(context, key, checkpoints)
    if context.visible_token is None:
        return result
    # Problem messages quote rows, which may belong to another token.
    problems = [problem._replace(message="The ledger's owner can see the details.") for problem in result.problems[:1]]
    return result._replace(problems=problems, repairs=[])


def verify_local_ledger(
    context: LedgerContext, key: str | None = None, checkpoints: tuple[str, ...] = (), archives: tuple[str, ...] = ()
) -> VerificationResult:
    """Like `verify_ledger`, for a local ledger only; also check the files in `archives`."""
    trusted = TrustedInputs(None if key is None else Verifier.parse(key), checkpoints, archives)
    target = AuditTarget.from_home(context.home)
    if key is None:
        target.require_key()
    result = _build_result(context.home, audit_ledger(target, trusted))
    # A failure against trusted inputs may be a wrong file, so it is not stored and raises no alert.
    if result.valid or not any(trusted):
        last_result = LastVerification(
            context.get_timestamp(), result.valid, result.entries, next(map(str, result.problems), None)
        )
        with suppress(OSError):  # A read-only copy, or no home yet.
            write_atomically(
                context.home.get_path(_LAST_VERIFICATION_FILE), encode_json(last_result._asdict()).encode()
            )
        if last_result.problem:
            report_verification_failure(context.home, last_result.problem)
    return result


def _build_result(home: Home, audit: AuditResult) -> VerificationResult:
    return VerificationResult(
        not audit.problems,
        audit.problems,
        _select_remediation(audit.problems) if audit.problems else None,
        audit.entry_count,
        audit.unsigned_count,
        audit.first_invalid_line,
        audit.payment_count,
        audit.key,
        os.access(home.signing_key, os.R_OK),
        list(audit.repairs),
    )


def _select_remediation(problems: list[Problem]) -> str:
    unrepairable_checks = {problem.check for problem in problems if not problem.repairable}
    if unrepairable_checks <= {"archive"}:
        return _REPAIR if problems[-1].repairable else _ARCHIVE
    if unrepairable_checks == {"unsigned"}:
        return _UNSIGNED
    return (
        _KEY
        if "key" in unrepairable_checks
        else _TRUSTED_INPUT_MISMATCH
        if unrepairable_checks == {"kept_checkpoint"}
        else _RESTORE
    )


def serialize_verification(result: VerificationResult) -> JsonObject:
    return result._asdict() | {"problems": [problem._asdict() for problem in result.problems]}


def load_last_verification(home: Home) -> LastVerification | None:
    """Return the cached last result. It is unsigned, so it proves nothing."""
    try:
        with open(home.get_path(_LAST_VERIFICATION_FILE), "rb") as file:
            return LastVerification(**decode_json(file.read()))
    except OSError, TypeError, InvalidInputError:
        return None
