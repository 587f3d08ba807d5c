"""The tools of the patrol. The readings are this host's. Repairs touch only the demo service."""

import os
import re
from collections import deque
from typing import Literal

import demo
import psutil
from pydantic import BaseModel, ValidationError

from retinue import Hit, ToolContext, ToolError, tool

MOST_LOAD_PER_CORE = 8
FULLEST_PERCENT = 98


class Reading(BaseModel):
    anomaly: bool
    summary: str
    evidence: list[str]


class Plan(BaseModel):
    action: Literal["restart", "clean", "none"]
    target: str = ""
    risk: Literal["low", "medium", "high"]
    advice: str


class Runbook(Plan):
    sign: str


def reading(anomaly: bool, summary: str, evidence: list[str] | None = None) -> Reading:
    return Reading(anomaly=anomaly, summary=summary, evidence=evidence or [summary])


@tool("host.cpu", effect="read")
def cpu() -> Reading:
    """The load over the last five minutes."""
    load = os.getloadavg()[1] / (os.cpu_count() or 1)
    return reading(load > MOST_LOAD_PER_CORE, f"the load is {load:.2f} per core")


@tool("host.memory", effect="read")
def memory() -> Reading:
    """How much memory is in use."""
    percent = psutil.virtual_memory().percent
    return reading(percent > FULLEST_PERCENT, f"memory is {percent:.0f}% used")


@tool("host.disk", effect="read")
def disk() -> Reading:
    """How full the disk and the service's cache are."""
    sizes = {file.name: file.stat().st_size for file in demo.CACHE.glob("*")}
    if (total := sum(sizes.values())) > demo.CACHE_QUOTA_BYTES:
        largest = [
            f"{name} takes {sizes[name]:,} bytes" for name in sorted(sizes, key=lambda name: -sizes[name])
        ]
        return reading(True, f"the cache is over its quota, at {total:,} bytes", largest[:5])
    percent = psutil.disk_usage(str(demo.FOLDER.parent)).percent
    return reading(percent > FULLEST_PERCENT, f"the disk is {percent:.0f}% full")


@tool("host.logs", effect="read")
def logs() -> Reading:
    """Whether the service is running, and the last errors in its log."""
    if not demo.LOG.exists():
        return reading(False, "no service is set up")
    if demo.is_running():
        return reading(False, "the service is running")
    with demo.LOG.open(errors="replace") as log:
        errors = [line.strip()[:300] for line in deque(log, 5) if " INFO " not in line]
    return reading(True, "the service is not running", errors)


@tool("host.findings", effect="read")
def findings(readings: dict[str, Reading]) -> dict[str, Reading]:
    """The readings that are not normal."""
    return {probe: found for probe, found in readings.items() if found.anomaly}


@tool("host.recheck", effect="read")
def recheck(probe: str) -> Reading:
    """Take one reading again."""
    return {"cpu": cpu, "memory": memory, "disk": disk, "logs": logs}[probe]()


def runbook_in(hit: Hit) -> Runbook:
    """Each is a title, then lines of `Key: value`."""
    fields = {
        key.lower(): text.strip() for key, text in re.findall(r"^\W*(\w+) *:(.*)", hit.text, re.MULTILINE)
    }
    fields |= {key: fields[key].lower() for key in ("sign", "action", "risk") if key in fields}
    try:
        return Runbook.model_validate(fields)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise ToolError(f"{hit.key} has no usable `{error['loc'][0]}`: {error['msg']}") from None


@tool("runbooks.match", effect="read")
def match(finding: str, hits: list[Hit]) -> dict[str, str]:
    """The advice of each runbook whose sign is in a finding, by title."""
    books = {hit.heading or hit.key: runbook_in(hit) for hit in hits}
    if found := {title: book.advice for title, book in books.items() if book.sign in finding.lower()}:
        return found
    raise ToolError(f"no runbook covers this: {finding}")


@tool("runbooks.plan", effect="read")
def plan(title: str, hits: list[Hit]) -> Plan:
    """What a runbook says to do."""
    return Plan(**vars(runbook_in(next(hit for hit in hits if title in (hit.heading, hit.key)))))


@tool("demo.repair")
def repair(action: str, target: str) -> str:
    """Restart the demo service, or empty its cache. Nothing else on this host is touched."""
    if (action, target) == ("restart", "demo-service"):
        if demo.is_running():
            return "It is running already."
        demo.start()
        return "Restarted."
    if (action, target) == ("clean", "demo-cache"):
        return f"Removed {len([file.unlink() for file in demo.CACHE.glob('*.tmp')])} files."
    raise ToolError(f"the patrol cannot {action} `{target}`")


@tool("incident.close", effect="idempotent")
def close(report: str, context: ToolContext) -> str:
    """File the report of an incident that is over."""
    (demo.FOLDER / f"incident-{context.idempotency_key}.txt").write_text(f"{context.trace_id}: {report}\n")
    return report
