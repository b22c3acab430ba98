"""A server's BatchExecutor in the test's thread, with batches that the test composes."""

import math
from unittest import mock

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.server import batch
from owl_ledger.server.ledger_pool import ServerBackend


class BatchRunner:
    def __init__(self, clock=None):
        self.client = LedgerClient(backend=ServerBackend(LedgerContext(clock=clock)))
        self._executor = batch.BatchExecutor(self.client, self._store_results, lambda: None)
        self._outcomes = {}

    def _store_results(self, results):
        for job, result in results:
            assert job.handle not in self._outcomes
            self._outcomes[job.handle] = result.error or result.value

    def run_batch(self, functions, split_index=0):
        """Return the value or the exception of each function. From `split_index` on, they form a second batch."""
        jobs, self._outcomes = [batch.Job(function, math.inf, index) for index, function in enumerate(functions)], {}
        with mock.patch.object(batch, "_MAX_BATCH_SECONDS", math.inf):
            for part in (jobs[:split_index], jobs[split_index:]):
                self._executor.pending += part
                while self._executor.pending:
                    self._executor.advance()
            while not self._executor.is_idle:
                self._executor.advance()
        return [self._outcomes[job.handle] for job in jobs]

    def close(self):
        self._executor.close()
