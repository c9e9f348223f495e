"""Lightning's view of the virtual IPUs."""

from typing import Any

import torch

_IPU_AVAILABLE = _POPTORCH_AVAILABLE = True  # programs import and patch these


class IPUAccelerator:
    """Each device is a replica of the model."""

    _lightning_base = "accelerators.Accelerator"

    def setup_device(self, device: torch.device) -> None:
        """Virtual IPUs need no set-up."""

    def teardown(self) -> None:
        """The strategy frees its programs."""

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return {}

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> int:
        count = len(devices) if isinstance(devices, list) else devices
        if not str(count).isdecimal() or int(count) < 1:
            raise ValueError(f"devices={devices!r} is not a count of IPUs. Use 1 or more.")
        return int(count)

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("ipu", index) for index in range(devices)]

    @staticmethod
    def auto_device_count() -> int:
        """One replica already uses all cores."""
        return 1

    @staticmethod
    def is_available() -> bool:
        return _IPU_AVAILABLE

    @staticmethod
    def name() -> str:
        return "ipu"
