"""What a compiled function may spend on recordings, trials, compilations and missed guards."""

import math


class Budget:
    """An account in estimated microseconds, which `costs.py` gives.

    Work may begin whenever the account is not in debt, and is charged once it is done. So the most
    that a function loses is the start, the share, and the one program that it is working on.
    """

    START = 200_000.0
    SHARE = 1 / 25  # of the work that the function's calls would be in PyTorch

    def __init__(self, is_unlimited: bool = False) -> None:
        self.balance = math.inf if is_unlimited else self.START

    @property
    def is_unlimited(self) -> bool:
        return self.balance == math.inf

    def earn(self, eager: float, saved: float = 0) -> None:
        """A program also earns what it has `saved`, which is negative if it is the slower."""
        self.balance += self.SHARE * eager + saved

    def spend(self, cost: float) -> None:
        self.balance -= cost

    def covers(self, cost: float = 0) -> bool:
        return self.balance >= cost
