"""What a job's files ask of the place where it runs."""

from collections.abc import Container
from pathlib import Path
from typing import Protocol

from reprise_agent.files.places import Places, Scratch
from reprise_agent.files.view import View
from reprise_agent.image.reader import Reader


class Folders(Protocol):
    private_folder: Path
    """Empty, except in a restored job's mount namespace."""

    def scratch(self, pids: list[int]) -> Scratch:
        """The node's scratch folders that these processes, or the shim, were told of."""

    def places(self, view: View, pids: list[int], known: Container[bytes] | None) -> Places:
        """Where the files are that must travel. `known` are in the last checkpoint.

        With None, no folder is searched.
        """

    def prepare_restore(self, view: View, reader: Reader) -> None:
        """Before the job's files are rolled back."""
