"""The audit bundle of a closed month: a zip file that can be verified without the ledger.

    statement.html   the month's statement
    rows.jsonl       one row for each payment, with the index and leaf hash of each of its entries
    closing.json     the ledger entry that closed the month: the totals, and the SHA-256 of both files above
    proofs.jsonl     the inclusion proof of the closing entry, then of each row's entries, in order
    checkpoint.txt   the signed checkpoint that the proofs lead to

An entry that holds a prompt or tool arguments is represented by its hash alone, unless the owner includes prompts.
"""
