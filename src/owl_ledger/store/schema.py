"""Numbered migrations. A released migration never changes: add another.

`entries` is the ledger. Every other table is derived from it (see `projection`), and is rebuilt after a
migration. Times are UTC timestamps and amounts are decimal text.
"""

from typing import Final

_FORMAT_1: Final = """
CREATE TABLE entries (
    seq INTEGER PRIMARY KEY,  -- The leaf's index, from 0.
    kind TEXT NOT NULL,
    body TEXT,                -- The JSON that was hashed. NULL once cleared.
    leaf BLOB NOT NULL
);

CREATE TABLE head (
    id INTEGER PRIMARY KEY,
    checkpoint TEXT NOT NULL,
    file_bytes INTEGER NOT NULL,  -- The length of all payment lines.
    next_prev_hash TEXT NOT NULL
);

-- The complete subtrees of 16 leaves or more, up to the checkpoint.
CREATE TABLE nodes (
    level INTEGER NOT NULL,
    position INTEGER NOT NULL,
    hash BLOB NOT NULL,
    PRIMARY KEY (level, position)
) WITHOUT ROWID;

CREATE TABLE state (key TEXT PRIMARY KEY, seq INTEGER NOT NULL, value TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE activity (
    seq INTEGER PRIMARY KEY,
    at TEXT NOT NULL,
    tool TEXT NOT NULL,
    wallet TEXT,
    chain TEXT,
    failed INTEGER,
    session TEXT NOT NULL,
    token TEXT NOT NULL,
    delivery TEXT NOT NULL,
    call_key TEXT,
    inner_key TEXT
);
CREATE INDEX activity_at ON activity (at);
CREATE INDEX activity_tool ON activity (tool, at);
CREATE INDEX activity_wallet ON activity (wallet, at) WHERE wallet IS NOT NULL;
CREATE INDEX activity_chain ON activity (chain, at) WHERE chain IS NOT NULL;
CREATE INDEX activity_failed ON activity (at) WHERE failed IS NOT NULL;
CREATE INDEX activity_call ON activity (call_key) WHERE call_key IS NOT NULL;
CREATE INDEX activity_inner ON activity (inner_key, at) WHERE inner_key IS NOT NULL;

CREATE TABLE activity_counts (
    day TEXT NOT NULL,
    tool TEXT NOT NULL,
    chain TEXT NOT NULL,
    calls INTEGER NOT NULL,
    errors INTEGER NOT NULL,
    PRIMARY KEY (day, tool, chain)
) WITHOUT ROWID;

-- Reservations that are still open.
CREATE TABLE holds (
    id TEXT PRIMARY KEY,
    seq INTEGER NOT NULL,
    token TEXT NOT NULL,
    session TEXT NOT NULL
) WITHOUT ROWID;

CREATE TABLE refusals (
    id TEXT PRIMARY KEY,
    seq INTEGER NOT NULL,  -- Its latest entry.
    at TEXT NOT NULL,
    times INTEGER NOT NULL,
    state TEXT NOT NULL,
    earlier TEXT,
    token TEXT NOT NULL
) WITHOUT ROWID;
CREATE INDEX refusals_at ON refusals (at);
CREATE INDEX refusals_state ON refusals (state, at);
CREATE INDEX refusals_earlier ON refusals (earlier) WHERE earlier IS NOT NULL;

-- Each payment once, with its amendments applied.
CREATE TABLE payments (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    at TEXT NOT NULL,
    service TEXT NOT NULL,
    skill TEXT NOT NULL,
    tool TEXT NOT NULL,
    agent TEXT NOT NULL,
    session TEXT NOT NULL,
    token TEXT NOT NULL,
    status TEXT NOT NULL,
    source TEXT NOT NULL,
    bucket TEXT NOT NULL,
    amount TEXT,
    currency TEXT NOT NULL,
    used_amount TEXT,  -- What it takes from a budget.
    used_currency TEXT,
    payee TEXT,
    tx_hash TEXT,
    confirmation_id TEXT,
    idempotency_key TEXT,
    review TEXT,
    service_words TEXT NOT NULL,  -- Folded, for filters without case.
    skill_words TEXT NOT NULL,
    request_words TEXT NOT NULL,
    amended TEXT  -- The whole record, once it differs from its entry.
);
CREATE INDEX payments_at ON payments (at);
CREATE INDEX payments_service ON payments (service, at);
CREATE INDEX payments_session ON payments (session) WHERE session <> '';
CREATE INDEX payments_payee ON payments (payee) WHERE payee IS NOT NULL;
CREATE INDEX payments_hash ON payments (tx_hash) WHERE tx_hash IS NOT NULL;
CREATE INDEX payments_confirmation ON payments (confirmation_id) WHERE confirmation_id IS NOT NULL;
CREATE INDEX payments_key ON payments (idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX payments_review ON payments (review, at) WHERE review IS NOT NULL;

CREATE TABLE amendments (payment INTEGER NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (payment, seq)) WITHOUT ROWID;

-- The duplicate index: payments by fingerprint, transfer key or call key.
CREATE TABLE memory (
    key TEXT NOT NULL,
    state TEXT NOT NULL,
    session TEXT NOT NULL,
    payment INTEGER NOT NULL,
    PRIMARY KEY (key, state, session, payment)
) WITHOUT ROWID;

-- By UTC day, by UTC hour, and (grain "names") by service, skill and tool over all time.
CREATE TABLE totals (
    grain TEXT NOT NULL,
    period TEXT NOT NULL,
    service TEXT NOT NULL,
    skill TEXT NOT NULL,
    tool TEXT NOT NULL,
    bucket TEXT NOT NULL,
    currency TEXT NOT NULL,
    amount TEXT NOT NULL,
    payments INTEGER NOT NULL,
    unpriced INTEGER NOT NULL,
    first_seq INTEGER NOT NULL,
    PRIMARY KEY (grain, period, service, skill, tool, bucket, currency)
) WITHOUT ROWID;

-- Budget counters. Each row has its scope, and is computed by a scan on first use.
CREATE TABLE meters (
    session TEXT NOT NULL,
    ends TEXT NOT NULL,
    starts TEXT NOT NULL,
    agent TEXT NOT NULL,
    service TEXT NOT NULL,
    skill TEXT NOT NULL,
    used TEXT NOT NULL,
    PRIMARY KEY (session, ends, starts, agent, service, skill)
) WITHOUT ROWID
"""

_FORMAT_2: Final = """
ALTER TABLE payments ADD COLUMN tags TEXT;

DROP TABLE holds;
CREATE TABLE holds (
    id TEXT PRIMARY KEY,
    seq INTEGER NOT NULL,
    token TEXT NOT NULL,
    session TEXT NOT NULL,
    call_id TEXT NOT NULL,
    at TEXT NOT NULL,
    payment_count INTEGER NOT NULL
) WITHOUT ROWID;
CREATE INDEX holds_call ON holds (session, token, call_id);
CREATE INDEX holds_at ON holds (at);

-- The duplicate and correlation keys of each open reservation.
CREATE TABLE reservation_keys (
    key TEXT NOT NULL,
    session TEXT NOT NULL,
    id TEXT NOT NULL,
    PRIMARY KEY (key, session, id)
) WITHOUT ROWID;

DROP TABLE meters;
CREATE TABLE meters (
    session TEXT NOT NULL,
    ends TEXT NOT NULL,
    starts TEXT NOT NULL,
    agent TEXT NOT NULL,
    service TEXT NOT NULL,
    skill TEXT NOT NULL,
    tool TEXT NOT NULL,
    payee TEXT NOT NULL,
    window_seconds INTEGER NOT NULL,
    used TEXT NOT NULL,
    held TEXT NOT NULL,
    PRIMARY KEY (session, ends, starts, agent, service, skill, tool, payee, window_seconds)
) WITHOUT ROWID
"""

MIGRATIONS: Final = (_FORMAT_1, _FORMAT_2)
