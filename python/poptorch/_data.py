"""Loaders that yield what one call consumes."""

import itertools
import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils import data

from poptorch._checks import expect
from poptorch.enums import DataLoaderMode, SharingStrategy
from poptorch.options import Options
from tremula.errors import Error


class AsynchronousDataAccessor:
    """Fetches up to `buffer_size` batches ahead, on a thread. The other settings have no effect."""

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
    ) -> None:
        self._dataset, self._buffer_size = dataset, buffer_size
        self._epoch: _Prefetcher | None = None

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> "AsynchronousDataAccessor":
        """Starts a new epoch."""
        self.terminate()
        self._epoch = _Prefetcher(iter(self._dataset), self._buffer_size)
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
        self._finished = False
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
        if end:
            self._finished = True
            raise end
        self._room.release()
        return batch

    def stop(self) -> None:
        """Waits, since the next epoch may reuse the same worker processes."""
        self._finished = True
        self._room.release()
        if self._thread is not threading.current_thread():
            self._thread.join()


class _JoinedBatches(data.Sampler[list[int]]):
    def __init__(self, batches: Any, count: int, drop_last: bool) -> None:
        self._groups = data.BatchSampler(batches, count, drop_last)

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[list[int]]:
        return (list(itertools.chain(*group)) for group in self._groups)  # type: ignore[arg-type]


class _Batches:
    """The loader's own iteration, for an accessor to run."""

    def __init__(self, loader: "DataLoader") -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return data.DataLoader.__iter__(self._loader)


class DataLoader(data.DataLoader[Any]):
    """PyTorch's loader, with `batch_size` as the size of one micro-batch.

    Each batch holds device iterations x gradient accumulation x replicas of those. Unlike in
    PyTorch, a short last batch is dropped by default.
    """

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: dict[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Iterable[list[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        expect(
            isinstance(options, Options),
            "poptorch.DataLoader takes a poptorch.Options first, then the dataset.",
        )
        if options.Distributed.numProcesses > 1 and auto_distributed_partitioning:
            raise Error(
                "Splitting a dataset among processes is not supported. Split it yourself, with "
                "auto_distributed_partitioning=False."
            )
        if (
            mode == DataLoaderMode.AsyncRebatched
            and num_workers > 1
            and isinstance(dataset, data.IterableDataset)
        ):
            raise Error(
                "AsyncRebatched is not supported for an iterable dataset with several workers. "
                "Use DataLoaderMode.Async."
            )
        options._freeze()
        self._options = options
        count = (
            options.device_iterations
            * options.Training.gradient_accumulation
            * options.replication_factor
        )
        self._combined_batch_size = None
        if batch_sampler is not None:
            if batch_size != 1 or shuffle:
                raise Error(
                    "A batch_sampler decides the batches alone. Leave out batch_size and shuffle."
                )
            kwargs["batch_sampler"] = _JoinedBatches(batch_sampler, count, drop_last)
        else:
            self._combined_batch_size = batch_size and batch_size * count
            kwargs |= {
                "batch_size": self._combined_batch_size,
                "drop_last": drop_last and batch_size is not None,
            }
        persistent = num_workers > 0 if persistent_workers is None else persistent_workers
        super().__init__(
            dataset,
            shuffle=shuffle,
            num_workers=num_workers,
            persistent_workers=persistent,
            **kwargs,
        )
        self._accessor = None
        if mode != DataLoaderMode.Sync:
            self._accessor = AsynchronousDataAccessor(_Batches(self), **(async_options or {}))

    @property
    def combinedBatchSize(self) -> int | None:
        return self._combined_batch_size

    @property
    def options(self) -> Options:
        return self._options

    def __iter__(self) -> Any:
        return super().__iter__() if self._accessor is None else iter(self._accessor)

    def terminate(self) -> None:
        """Stops prefetching, and the worker processes."""
        if self._accessor is not None:
            self._accessor.terminate()
        self._iterator = None
