"""`owl verify`, `checkpoint`, `key`, `receipt`, `repair`, `backup` and `restore`."""

import os
from typing import Final

import click

from owl_ledger.cli.output import add_json_option, print_bytes, print_json, print_line
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.model.errors import InvalidInputError, UsageError, VerificationError
from owl_ledger.model.json_codec import MAX_BYTES
lazy from owl_ledger.cli.close import print_verified_bundle
lazy from owl_ledger.ledger.backup import create_backup, restore_backup
lazy from owl_ledger.ledger.receipts import create_checkpoint, create_receipt, load_public_key, verify_receipt
lazy from owl_ledger.ledger.repair import repair_ledger
lazy from owl_ledger.ledger.verification import (
    VerificationResult,
    serialize_verification,
    verify_ledger,
    verify_local_ledger,
)
lazy from owl_ledger.model.record import get_section, get_service_name
lazy from owl_ledger.reports.formatting import format_record_amount, format_status

_FILE: Final = click.Path(exists=True, dir_okay=False)
_FILE_OR_STDIN: Final = click.Path(exists=True, dir_okay=False, allow_dash=True)


def _read_note(path: str) -> str:
    """Read a signed note, normalizing the line endings and outer whitespace that mail and editors change."""
    try:
        with click.open_file(path, encoding="utf-8-sig") as file:
            text: str = file.read(MAX_BYTES + 1)
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8 text.") from None
    if len(text) > MAX_BYTES:
        raise InvalidInputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    return text.strip() + "\n"


@click.command("verify")
@click.option(
    "--checkpoint", "checkpoints", type=_FILE_OR_STDIN, multiple=True, help="One that the ledger must extend."
)
@click.option("--key", "key_option", metavar="KEY", help="The key to trust, as `owl key` prints it, or a file with it.")
@click.option("--receipt", "receipt_path", type=_FILE_OR_STDIN, help="Check this receipt instead, with no ledger.")
@click.option("--bundle", "bundle_path", type=_FILE, help="Check this bundle from `owl close` instead, with no ledger.")
@click.option("--archive", "archives", type=_FILE, multiple=True, help="Also check this archive of cleared activity.")
@add_json_option
@click.pass_obj
def run_verify(
    context: LedgerContext,
    /,
    checkpoints: tuple[str, ...],
    key_option: str | None,
    receipt_path: str | None,
    bundle_path: str | None,
    archives: tuple[str, ...],
    as_json: bool,
) -> None:
    """Check that nothing was changed, or check a receipt or a bundle.

    Exits 1 if a check fails, and says where and what to do.

    \b
      owl verify
      owl verify --checkpoint kept.checkpoint
      owl verify --receipt payment.receipt --key "$(owl key)"
      owl verify --bundle owl-2026-03.zip --key "$(owl key)"
    """
    key_text = _read_note(key_option) if key_option and os.path.isfile(key_option) else key_option
    if receipt_path or bundle_path:
        kind = "receipt" if receipt_path else "bundle"
        if key_text is None or checkpoints or archives or (receipt_path and bundle_path):
            raise UsageError(f"--{kind} takes --key and nothing else: the key that the owner got from `owl key`.")
        try:
            if receipt_path:
                _print_verified_receipt(_read_note(receipt_path), key_text, as_json)
            elif bundle_path:
                print_verified_bundle(bundle_path, key_text, as_json)
        except VerificationError as error:
            if as_json:
                print_json({"valid": False, "problems": [{"check": kind, "message": str(error)}]})
            raise VerificationError(f"The {kind} is not valid. {error}") from None
        return
    notes = tuple(map(_read_note, checkpoints))
    result = (
        verify_local_ledger(context, key_text, notes, archives) if archives else verify_ledger(context, key_text, notes)
    )
    if as_json:
        print_json(serialize_verification(result))
    else:
        _print_verification(result)
        if result.valid and notes:
            print_line("The ledger extends the trusted checkpoint.")
        for path in archives if result.valid else ():
            print_line(f"The archive {path} matches the ledger.")
    if not result.valid:
        raise click.exceptions.Exit(1)


def _print_verification(result: VerificationResult) -> None:
    if not result.valid:
        click.secho("The ledger fails its check.", fg="red", bold=True)
        for problem in result.problems:
            print_line(f"  {problem.check}: {problem}")
        print_line(result.advice)
        return
    if not result.entries:
        print_line("The ledger is empty: nothing has been recorded yet.")
        return
    click.secho("The ledger is valid.", fg="green", bold=True)
    print_line(f"  Entries: {result.entries}, of which payments: {result.total}")
    print_line(f"  Not signed yet: {result.unsigned}")
    print_line(f"  Key: {result.key}")
    for entry in result.repairs:
        print_line(f"  Repaired at {entry['timestamp']}: {entry['problems'][0]}")
        if "accepted_unsigned" in entry:
            print_line("    The owner accepted entries {} to {} unsigned.".format(*entry["accepted_unsigned"]))
    if not result.can_sign:
        print_line("  The file signing.key is not here. Until it is back, this ledger denies new payments.")


def _print_verified_receipt(text: str, key_text: str, as_json: bool) -> None:
    proven = verify_receipt(text, key_text)
    if as_json:
        print_json({"valid": True, **proven._asdict()})
        return
    payment = proven.payment
    click.secho("The receipt is valid.", fg="green", bold=True)
    fields = [
        ("Payment", payment.get("id")),
        ("Time", payment.get("timestamp")),
        ("Amount", format_record_amount(payment)),
        ("Status", format_status(payment)),
        ("Service", get_service_name(payment)),
        ("Payee", payment.get("payee")),
        ("Chain", get_section(payment, "amount").get("chain")),
        ("Hash", payment.get("tx_hash")),
        ("Confirmation", payment.get("confirmation_id")),
        *(("Amended", f"{amendment.get('timestamp')}: {amendment.get('note')}") for amendment in proven.amendments),
        ("Ledger", f"{proven.origin}, entry {proven.entry} of {proven.size}"),
    ]
    for name, value in fields:
        if value:
            print_line(f"  {name + ':':<14}{value}")


def _print_proof(name: str, text: str, as_json: bool) -> None:
    if as_json:
        print_json({name: text})
    else:
        print_bytes([text.removesuffix("\n").encode() + b"\n"])


@click.command("checkpoint")
@add_json_option
@click.pass_obj
def print_checkpoint(context: LedgerContext, as_json: bool) -> None:
    """Print a signed checkpoint, to keep where agents can't write.

    `owl verify --checkpoint FILE` then catches a rollback, and a rewrite by someone who has the key.
    """
    _print_proof("checkpoint", create_checkpoint(context), as_json)


@click.command("key")
@add_json_option
@click.pass_obj
def print_key(context: LedgerContext, as_json: bool) -> None:
    """Print the public key, with which others check your receipts."""
    _print_proof("key", load_public_key(context), as_json)


@click.command("receipt")
@click.argument("payment_id", metavar="ID")
@add_json_option
@click.pass_obj
def print_receipt(context: LedgerContext, payment_id: str, as_json: bool) -> None:
    """Print one payment with its proof, for anyone to check.

    It holds the payment's whole record, the request behind it included, and no other entry.
    """
    _print_proof("receipt", create_receipt(context, payment_id), as_json)


@click.command("repair")
@click.option("--accept-unsigned", is_flag=True, help="Vouch for what was recorded while the key was missing.")
@add_json_option
@click.pass_obj
def run_repair(context: LedgerContext, accept_unsigned: bool, as_json: bool) -> None:
    """Rebuild the JSONL file, totals and indexes from the entries.

    The damaged copy is kept, and the ledger notes the repair. A changed entry is never repaired.
    """
    result = repair_ledger(context, accept_unsigned=accept_unsigned)
    if as_json:
        print_json(
            {
                "repaired": result.problems,
                "kept_in": result.backup_directory,
                **serialize_verification(result.verification),
            }
        )
    else:
        print_line("Repaired:" if result.problems else "Nothing to repair.")
        for problem in result.problems:
            print_line(f"  {problem}")
        if result.backup_directory:
            print_line(f"The damaged copy is in {result.backup_directory}.")
        _print_verification(result.verification)
    if not result.verification.valid:
        raise click.exceptions.Exit(1)


@click.command("backup")
@click.argument("path", metavar="FILE", type=click.Path(dir_okay=False))
@click.option("--force", is_flag=True, help="Replace an earlier backup of the same name.")
@add_json_option
@click.pass_obj
def run_backup(context: LedgerContext, path: str, force: bool, as_json: bool) -> None:
    """Write a verified copy of the ledger, while agents go on.

    FILE is a tar file. It holds the signing key, so keep it private.
    """
    result = create_backup(context, path, replace=force)
    if as_json:
        print_json(result._asdict())
    else:
        print_line(
            f"Backed up {result.entries} entries to {result.path}. It holds the signing key, so keep it private."
        )


@click.command("restore")
@click.argument("path", metavar="FILE", type=_FILE)
@add_json_option
@click.pass_obj
def run_restore(context: LedgerContext, path: str, as_json: bool) -> None:
    """Bring back a backup, into a home that has no ledger."""
    result = restore_backup(context.home, path)
    if as_json:
        print_json(result._asdict())
    else:
        print_line(f"Restored {result.entries} entries to {result.path}.")
        print_line("The guard doesn't know of payments made since the backup.")
