"""Reporting on a command's files one by one, in words or as JSON."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from ccs_cli.cli.console import Progress, describe, say
from ccs_cli.cli.jobs import Job

if TYPE_CHECKING:
    from ccs_cli.container.header import Header

# A ratio is also shown as a fraction, if its denominator is at most this and so is easy to read.
_MAX_SHOWN_DENOMINATOR = 1024


class Result(NamedTuple):
    """How one job ended."""

    job: Job
    status: str  # done, skipped or failed
    text: str = ""  # what was written, or what went wrong
    facts: dict[str, Any] | None = None  # the figures for --json
    notices: Sequence[str] = ()

    @classmethod
    def failure(cls, job: Job, error: BaseException) -> "Result":
        """The result of a job that raised `error`."""
        return cls(job, "failed", describe(error, job.label))


class Tally:
    """Prints each result as it comes, and counts the failures."""

    def __init__(
        self,
        total: int,
        quiet: bool,
        as_json: bool = False,
        progress: Progress = lambda label, done: None,
    ) -> None:
        self.total = total
        self.quiet = quiet
        self.as_json = as_json
        self.progress = progress
        self.seen = self.failed = 0
        self.passed_over = ""

    def add(self, result: Result) -> None:
        """Reports one result, and moves the progress bar on."""
        job = result.job
        failed = result.status == "failed"
        self.seen += 1
        self.failed += failed
        self.passed_over += job.passed_over
        if self.as_json:
            line = {"input": job.source, "output": str(job.target), "status": result.status}
            extra = {"error": result.text} if failed else {"notices": list(result.notices)}
            print(json.dumps(line | (result.facts or {}) | extra), flush=True)
        if failed:
            say(f"ccs: {result.text}")
        elif result.status == "done" and not (self.quiet or self.as_json):
            say(f"{job.label} -> {job.target or 'stdout'}: {result.text}")
            for notice in result.notices:
                say(f"{job.label}: note: {notice}")
        self.progress(job.label, self.seen / self.total)

    def finish(self) -> None:
        """Prints the closing lines, and exits with 1 if any job failed."""
        if self.passed_over and not self.quiet:
            say(f"ccs: {self.passed_over}")
        if self.failed:
            if self.total > 1 and not self.quiet:
                say(f"ccs: {self.failed} of {self.total} inputs failed")
            raise typer.Exit(1)


def summarise(headers: "list[Header]", size: int) -> tuple[str, dict[str, Any]]:
    """A .ccs file's real ratio, bytes and bits per pixel, in words and as data."""
    from ccs_cli.container.header import overall_ratio, pixel_count

    ratio = overall_ratio(headers)
    bpp = 8 * size / pixel_count(headers)
    facts = {"sensing": headers[0].sensing, "ratio": float(ratio), "bytes": size, "bpp": bpp}
    exactly = f" ({ratio})" if ratio.denominator <= _MAX_SHOWN_DENOMINATOR else ""
    at_ratio = f"{headers[0].sensing} sensing at ratio {float(ratio):.4g}{exactly}"
    kept = "every row" if headers[0].every_row else at_ratio
    return f"{kept}, {size:,} bytes, {bpp:.3f} bits per pixel", facts
