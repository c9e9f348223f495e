"""How much of a call a tracker follows."""

import types
from typing import Any

from tremula.torch.reads import trust
from tremula.torch.reads.sources import Source
from tremula.torch.reads.trust import Trust


class Scope:
    """All of the call. A front end that has no plain call to fall back to follows less."""

    # A strict scope follows everything, and what it cannot is an obstacle. Any other is asked about
    # each object and read, goes on after a failure and judges no C function.
    is_strict = True

    def follows(self, value: Any, source: Source) -> bool:
        """An object that is not followed counts by its identity."""
        return True

    def counts_read(self, owner: Any, name: str, reader: types.FrameType) -> bool:
        return True

    def trust_in(self, code: types.CodeType, namespace: dict[str, Any]) -> Trust:
        return trust.of_code(code, namespace)
