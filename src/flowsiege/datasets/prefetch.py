"""Reading ahead, so that decoding overlaps with the network."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


def prefetch_items(read: Callable[[Key], Item], keys: Iterable[Key], ahead: int = 2) -> Generator[Item]:
    """Yield `read(key)` for each key, in order.

    Args:
        read: Runs in worker threads.
        keys: Its arguments.
        ahead: The maximum number of further items in memory.
    """
    pending: deque[Future[Item]] = deque()
    with ThreadPoolExecutor(ahead) as pool:
        for key in keys:
            pending.append(pool.submit(read, key))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
