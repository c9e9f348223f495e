"""Fetching batches ahead of the training loop."""

import queue
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from poptorch._sampling import rebatched
from poptorch.enums import SharingStrategy
from tremula.errors import Error


class AsynchronousDataAccessor:
    """Fetches up to `buffer_size` batches ahead, on a thread."""

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        self._epoch: _Prefetcher | None = None
        if getattr(dataset, "_accessor", None) is not None:
            raise Error(
                "This loader is asynchronous already. Use it as it is, or give it "
                "mode=DataLoaderMode.Sync."
            )
        self._dataset, self._buffer_size = dataset, max(buffer_size, 1)
        self.rebatched_size = rebatched_size
        self._drop_last = getattr(dataset, "drop_last", True)
        if early_preload:
            iter(self)

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> "AsynchronousDataAccessor":
        """Starts a new epoch."""
        if self._epoch is None or self._epoch.was_used:
            self.terminate()
            batches = iter(self._dataset)
            if self.rebatched_size:
                batches = rebatched(batches, self.rebatched_size, self._drop_last)
            self._epoch = _Prefetcher(batches, self._buffer_size)
        return self

    def __next__(self) -> Any:
        if self._epoch is None:
            iter(self)
        assert self._epoch
        return self._epoch.take()

    def __del__(self) -> None:
        self.terminate()

    def terminate(self) -> None:
        if epoch := vars(self).get("_epoch"):
            epoch.stop()
        self._epoch = None


class _Prefetcher:
    def __init__(self, batches: Iterator[Any], depth: int) -> None:
        self._ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._room = threading.Semaphore(depth)
        self._finished = self.was_used = False
        self._thread = threading.Thread(target=self._fetch, args=[batches], daemon=True)
        self._thread.start()

    def _fetch(self, batches: Iterator[Any]) -> None:
        try:
            while self._room.acquire() and not self._finished:
                self._ready.put((next(batches), None))
        except BaseException as end:  # StopIteration too
            self._ready.put((None, end))

    def take(self) -> Any:
        if self._finished:
            raise StopIteration
        batch, end = self._ready.get()
        is_first, self.was_used = not self.was_used, True
        if end is None:
            self._room.release()
            return batch
        self._finished = True
        if not isinstance(end, StopIteration):
            # A dying worker drops its connections first. PyTorch's signal handler then raises,
            # with the real cause, and should do so here and not somewhere later.
            time.sleep(0.3)
            raise Error(f"Loading data failed: {type(end).__name__}: {end}") from end
        if is_first:
            raise Error(
                "The dataset gives no batch. Add samples, make batches smaller, or use "
                "drop_last=False."
            )
        raise StopIteration

    def stop(self) -> None:
        """Waits, since the next epoch may reuse the same worker processes."""
        self._finished = True
        self._room.release()
        if self._thread is not threading.current_thread() and not sys.is_finalizing():
            self._thread.join()
