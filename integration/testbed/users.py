"""Ordinary users that exist only inside a site."""

import os
from pathlib import Path

# Debian reserves this range and allocates nothing from it on its own.
USERS = {"alice": 61001, "bob": 61002}


def create(homes: Path, etc: Path) -> None:
    """Make the users' homes, and add them to the site's own copy of /etc."""
    accounts, groups = [], []
    for name, number in USERS.items():
        home = homes / name
        home.mkdir(parents=True)
        os.chown(home, number, number)
        accounts.append(f"{name}:x:{number}:{number}::{home}:/bin/bash")
        groups.append(f"{name}:x:{number}:")
    for table, added in ((etc / "passwd", accounts), (etc / "group", groups)):
        kept = [line for line in table.read_text().splitlines() if line.split(":")[0] not in USERS]
        _replace(table, kept + added)


def _replace(table: Path, lines: list[str]) -> None:
    table.unlink()  # writing through a symbolic link could reach the machine's own file
    table.write_text("".join(f"{line}\n" for line in lines))
    table.chmod(0o644)
