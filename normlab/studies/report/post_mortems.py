"""What a report says of each run that failed."""

from normlab.diagnostics.post_mortem import describe
from normlab.studies.report.findings import Findings
from normlab.studies.report.runs import Run


def post_mortems(findings: Findings) -> dict[Run, list[str]]:
    """The lines for each run that was spiky, stalled, diverged or crashed."""
    found = {}
    for run in findings.every_run:
        if post_mortem := run.summary.get("post_mortem"):
            reason = run.summary["verdict_reason"]
            found[run] = [f"{reason[0].upper()}{reason[1:]}.", *describe(post_mortem)]
        elif run.summary.get("error"):
            found[run] = [run.summary["error"]]
    return found
