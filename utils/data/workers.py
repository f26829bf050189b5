"""Running jobs on several processes while keeping their order, so that the result does not depend on how many."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from loky import cpu_count

from ..errors import UserError
from .records import Encoder

Result = TypeVar("Result")
_PATIENCE = 0.5  # seconds of work after which processes repay their start
_encoder: Encoder  # in a worker


def run_in_order(
    items: Iterable[Result | Callable[[Encoder], Result]], encoder: Encoder, num_proc: int | None
) -> Generator[Result, None, None]:
    """Each job's result. An item that is a result already passes through. Only a few are in flight at a time."""
    count = num_proc or min(16, cpu_count())
    if multiprocessing.current_process().daemon:  # may not have children
        count = 1
    remaining, spent = iter(items), 0.0
    if count == 1 or num_proc is None:
        for item in remaining:
            started = time.monotonic()
            result = item(encoder) if callable(item) else item
            spent += time.monotonic() - started if callable(item) else 0
            yield result
            if count > 1 and spent > _PATIENCE:
                break
        else:
            return
    # Forked workers need not import the caller's script again, nor have the tokenizer pickled.
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (encoder, os.getpid()))
    pending: deque[Any] = deque()
    failure: UserError | None = None
    try:
        while True:
            try:
                item = next(remaining)
            except StopIteration:
                break
            except UserError as error:  # an earlier line may be at fault too, and is to be reported first
                failure = error
                break
            pending.append(pool.submit(_work, item) if callable(item) else item)
            if len(pending) > 4 * count:
                yield _result_of(pending.popleft())
        yield from map(_result_of, pending)
        if failure:
            raise failure
    except BrokenProcessPool as error:
        raise UserError("a process that converts data was killed, perhaps for memory; lower --num-proc") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _result_of(item: Any) -> Any:
    return item.result() if isinstance(item, Future) else item


def _work(job: Callable[[Encoder], Result]) -> Result:
    return job(_encoder)


def _start_worker(encoder: Encoder, parent: int) -> None:
    global _encoder
    _encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    leave_with_parent(parent)


def leave_with_parent(parent: int) -> None:
    """End this process when its parent dies. An orphan would keep the lock that a restart waits for."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
