"""Reporting on a batch, file by file."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import typer

from ccs_cli.cli.console import Progress, describe, say
from ccs_cli.cli.jobs import Job


class Result(NamedTuple):
    job: Job
    status: str  # done, skipped or failed
    text: str = ""
    facts: dict[str, Any] | None = None
    notices: Sequence[str] = ()

    @classmethod
    def failure(cls, job: Job, error: BaseException) -> "Result":
        return cls(job, "failed", describe(error, job.label))


class Tally:
    def __init__(self, total: int, quiet: bool, as_json: bool, progress: Progress) -> None:
        self.total, self.quiet, self.as_json, self.progress = total, quiet, as_json, progress
        self.seen = self.failed = 0

    def add(self, result: Result) -> None:
        job, failed = result.job, result.status == "failed"
        self.seen, self.failed = self.seen + 1, self.failed + failed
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
        if self.failed:
            if self.total > 1 and not self.quiet:
                say(f"ccs: {self.failed} of {self.total} inputs failed")
            raise typer.Exit(1)
