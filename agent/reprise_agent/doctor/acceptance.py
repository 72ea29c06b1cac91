"""The last step of `reprise setup`: that a job can really use the CRIU which it has chosen."""

import os
from collections.abc import Callable

from reprise_agent.criu.program import Criu
from reprise_agent.doctor.installation import takes_jobs
from reprise_agent.doctor.trial import Account, closed_to_users, try_job, try_job_apart
from reprise_core.settings import Settings, load_site_settings
from reprise_proto.errors import RepriseError


def accept(settings: Settings, criu: Criu, account: Account, say: Callable[[str], None]) -> str:
    """Returns what was proved. Before a node has its agent, a temporary one stands in."""
    is_root = os.geteuid() == 0
    installed = takes_jobs(settings) and not settings.kubernetes
    if is_root and installed:
        installed = load_site_settings(settings.site).prefix == settings.prefix
    if is_root and not installed and (closed := closed_to_users(criu)):
        say(f"only root's jobs can use this installation, because {closed} is closed to others")
        account = Account.own()
    say(f"trying a job as {account.name}")
    try:
        return (try_job if installed else try_job_apart)(settings, account)
    except RepriseError as error:
        cure = f"{error.cure}\n`reprise doctor` shows what this node lacks.".strip()
        raise RepriseError(f"CRIU is in place, but {error.what}", cure) from None
