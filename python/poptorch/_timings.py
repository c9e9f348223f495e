"""The clock readings of an executor's last call."""

import datetime

from poptorch._step.session import Session
from poptorch.options import Options
from tremula.errors import Error
from tremula.torch import structures

Latency = tuple[float, float, float]  # least, most and mean, in seconds


class Timings:
    """A call hands over all its micro-batches at once, so they all have the call's times."""

    _session: Session | None
    _options: Options
    _call_times: tuple[float, float] | None = None  # its start and end

    def _readings(self) -> tuple[float, ...]:
        if not self._call_times or not self._session or not self._session.function.latest:
            return 0, 0, 0, 0
        return self._call_times[0], *self._session.function.latest.run_times, self._call_times[1]

    def _latency(self, start: int, end: int) -> Latency:
        return (self._readings()[end] - self._readings()[start],) * 3

    def getHostIpuLatency(self) -> Latency:
        return self._latency(0, 1)

    def getComputeLatency(self) -> Latency:
        return self._latency(1, 2)

    def getIpuHostLatency(self) -> Latency:
        return self._latency(2, 3)

    def getLatency(self) -> Latency:
        return self._latency(0, 3)

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        """For each input or output tensor, a time for each of its micro-batches."""
        names = ("input", "input_complete", "output", "output_complete")
        if not self._call_times or not self._session or not self._session.function.latest:
            return {name: [[]] for name in names}
        settings, micro_batch = self._session.settings, self._session.function.latest.micro_batch
        inputs = len(structures.tensors_of(micro_batch.arguments)), settings.micro_batches
        outputs = len(micro_batch.constant_outputs), settings.returned_micro_batches
        return {
            name: [[time] * steps for _ in range(tensors)]
            for name, time, (tensors, steps) in zip(
                names, self._readings(), (inputs, inputs, outputs, outputs)
            )
        }

    def cycleCount(self) -> int:
        """Of one device iteration, on a clock of 1 GHz."""
        if not self._options._Popart.options.get("instrumentWithHardwareCycleCounter"):
            raise Error("cycleCount() needs opts.logCycleCount(True).")
        if not self._call_times:
            raise Error("cycleCount() needs a finished call. Call the model first.")
        return round(self.getComputeLatency()[0] * 1e9 / self._options.device_iterations)

    def compilationTime(self) -> datetime.timedelta:
        if not self._options.show_compilation_progress_bar:
            raise Error("compilationTime() needs opts.showCompilationProgressBar(True).")
        if not self._session:
            raise Error(
                "compilationTime() needs a compiled model. Call the model, or its compile(), first."
            )
        return datetime.timedelta(seconds=self._session.compile_seconds)
