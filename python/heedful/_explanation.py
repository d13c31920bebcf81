from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Explanation:
    """Which back end would run a call, and why the others would not."""

    backend: str | None
    """None if no back end can serve the call."""
    declined: dict[str, str]

    def __repr__(self) -> str:
        verdict = f"runs on {self.backend}" if self.backend else "no back end can run this"
        return "\n".join([verdict, *(f"  not {name}: {reason}" for name, reason in self.declined.items())])
