"""Import every module that registers an operation."""

import pkgutil
from functools import cache
from importlib import import_module

from owl_ledger import alerts, ledger, reconcile, reports
from owl_ledger.ledger.operation import OPERATIONS, Operation


@cache
def load_operations() -> dict[str, Operation]:
    for package in (alerts, ledger, reconcile, reports):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    return dict(sorted(OPERATIONS.items()))
