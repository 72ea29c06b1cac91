"""Finding the cause in CRIU's log. Successful runs log errors too, and a failure sets off more."""

import re

_ERROR = re.compile(r"(?:Error \([^)]*\): |^reprise: )(.*)", re.M)
_HARMLESS = re.compile(
    r"Can't setup RLIMIT_NOFILE|net: Unexpected error|Could not process rule|stats-"
    r"|failed removing policy dir|Dumping FAILED|Restoring FAILED"
)

# The first that matches wins: (what CRIU logs, what it means, the cure).
_CAUSES = (
    (
        r"File (?P<path>.+) has bad size (?P<now>\d+) \(expect (?P<then>\d+)\)",
        "/{path} had {then} bytes at the checkpoint and now has {now}",
        "Put back the file as it was, or start again with --fresh.",
    ),
    (
        r"Can't open file (?P<path>.+) on restore: (?P<why>.*)",
        "the job had /{path} open, and it cannot be opened now ({why})",
        "Put the file back, or run where its file system is mounted.",
    ),
    (
        r"Can't bind (?:inet socket|id).*Address already in use",
        "a port or a socket's name that the job had is another program's here",
        "End that program, or continue the job on another node.",
    ),
    (
        r"Non-empty write queue on an in-flight socket",
        "a process has not accepted a Unix connection that the job has made to it",
        "It can be saved once it has.",
    ),
    (
        r"suspending seccomp failed",
        "a process of the job has a seccomp filter, which only a site agent can save",
        "Ask an administrator to run `reprise agent`.",
    ),
    (
        r"Timeout reached\. Try to interrupt|Unable to interrupt task",
        "a process of the job could not be frozen",
        "It may be traced by a debugger, or stuck on a file system that does not answer.",
    ),
)


def culprit(log: str) -> int | None:
    """The process at which a dump failed, by its pid in the job's namespace."""
    found = re.search(r"(?:Dump|Collect|Can't infect)[a-z ]* \(pid: (\d+)\)", log)
    return int(found[1]) if found else None


def diagnose(log: str) -> tuple[str, str]:
    """The cause, without a full stop, and its cure. Either may be empty."""
    for pattern, what, cure in _CAUSES:
        if match := re.search(pattern, log):
            return what.format_map(match.groupdict()), cure
    errors = [line for line in _ERROR.findall(log) if not _HARMLESS.search(line)]
    return (errors[0].strip().removesuffix(".") if errors else ""), ""
