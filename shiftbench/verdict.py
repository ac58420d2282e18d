"""What `verify` found."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "failed", "not checked", "note"]
MOST_NAMED = 3


@dataclass(frozen=True)
class Finding:
    folder: str
    status: Status
    """A note is about what was left out on purpose, and does not stand in the way of a pass."""
    subject: str
    detail: str


@dataclass(frozen=True)
class Verification:
    """True only if nothing failed and nothing had to go unchecked. Printing it lists all."""

    findings: tuple[Finding, ...]

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "failed"]

    @property
    def unchecked(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "not checked"]

    def __bool__(self) -> bool:
        return not (self.failures or self.unchecked)

    def __str__(self) -> str:
        # One cause often shows in hundreds of runs.
        subjects = defaultdict(list)
        for finding in dict.fromkeys(self.findings):
            subjects[finding.folder, finding.status, finding.detail].append(finding.subject)
        lines, previous = [], None
        for (folder, status, detail), names in subjects.items():
            lines += [] if folder == previous else [folder]
            more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
            lines.append(f"  {status:11} {'; '.join(names[:MOST_NAMED])}{more}: {detail}")
            previous = folder
        unproven = "Not verified: nothing failed, but some of it could not be checked."
        lines.append("Failed." if self.failures else unproven if self.unchecked else "Verified.")
        # Names come from others' files, and must not steer the terminal.
        return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)
