"""What `verbose` prints: whole lines, which suit a terminal, a notebook and a log file alike."""

from time import monotonic

FREE_LINES = 20  # after these, a meter prints at most one line in each interval
INTERVAL = 1.0  # seconds


class Meter:
    """Counts the steps of one piece of work. Unless it is `shown`, it prints nothing."""

    def __init__(self, shown: bool, unit: str, total: int | None = None) -> None:
        self.shown, self.unit, self.total = shown, unit, total
        self.start = self.printed = monotonic()
        self.count = 0

    def __call__(self, detail: str = "", last: bool = False) -> None:
        """One more step is done."""
        self.count += 1
        now, early = monotonic(), self.total is None and self.count <= FREE_LINES
        due = now - self.printed >= INTERVAL or self.count in (1, self.total)
        if self.shown and (due or early or last):
            self.printed = now
            step = f"{self.unit} {self.count}" + f" of {self.total}" * (self.total is not None)
            say(f"{step} ({now - self.start:.1f} s)" + f": {detail}" * bool(detail))


def say(line: str) -> None:
    print(line + "\n", end="", flush=True)  # in one piece, so that threads do not interleave
