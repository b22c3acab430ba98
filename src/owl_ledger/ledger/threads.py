"""Run a function in a daemon thread, which unlike an executor's can be abandoned at exit."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread


def run_in_thread[T](function: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    Thread(target=resolve_future, daemon=True).start()
    return future
