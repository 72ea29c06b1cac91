"""`reprise undone`."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from reprise_cli import options, report
from reprise_core.settings import load_settings
from reprise_proto.errors import RepriseError
from reprise_proto.text import shown
from reprise_proto.units import format_size


def undone(
    name: options.Name,
    remove: Annotated[bool, typer.Option("--remove", help="Delete all of it.")] = False,
    store: options.Store = None,
    config: options.Config = None,
    as_json: options.Json = None,
) -> None:
    """List what a job wrote after a checkpoint, and a restore took out of its files again."""
    from reprise_shim import job_requests

    settings = load_settings(config, name=name, store=store, as_json=as_json)
    status = job_requests.status(settings, job_requests.job_name(settings, store))
    folders = [Path(os.fsdecode(folder)) for folder in status.undone_folders]
    try:
        files = [file for folder in folders for file in _files(folder)]
        for folder in filter(Path.is_dir, folders) if remove else ():
            _remove(folder)
    except OSError as error:
        raise RepriseError(f"cannot use {shown(str(error.filename))}: {error.strerror}.") from None
    total = (
        f"{len(files)} file{'s' * (len(files) != 1)}, {format_size(sum(f['bytes'] for f in files))}"
    )
    if settings.as_json:
        report.print_json({"name": status.job.name, "files": files, "removed": remove})
    elif not files:
        print(f'This node sees no files that a restore took out of "{status.job.name}".')
    elif remove:
        print(f"Removed {total}.")
    else:
        rows = [[file["path"], format_size(file["bytes"]), file["kept"]] for file in files]
        print(*report.table([["FILE", "SIZE", "KEPT AS"], *rows]), sep="\n")
        print(f"{total}. --remove deletes them.")


def _files(folder: Path) -> Iterator[dict[str, Any]]:
    """Each numbered folder in it mirrors the root. Folders that are empty count as files."""
    mirrors = [top for top in folder.iterdir() if top.name.isdigit()] if folder.is_dir() else []
    for top in sorted(mirrors, key=lambda top: int(top.name)):
        for path in sorted(top.rglob("*")):
            status = path.lstat()
            if not (stat.S_ISDIR(status.st_mode) and any(path.iterdir())):
                size = min(status.st_size, 512 * status.st_blocks) * stat.S_ISREG(status.st_mode)
                yield {"path": f"/{path.relative_to(top)}", "kept": str(path), "bytes": size}


def _remove(folder: Path) -> None:
    for inner, _, _ in os.walk(folder):
        os.chmod(inner, stat.S_IRWXU)  # The job may have made it read-only.
    shutil.rmtree(folder)
    with contextlib.suppress(OSError):  # They may still hold logs.
        folder.parent.rmdir()
        if folder.parents[1].name.startswith(".reprise-undo-"):
            folder.parents[1].rmdir()
