"""The shape of one MPI world."""

from dataclasses import dataclass

from reprise_shim.slurm.mpi.choice import Offer


@dataclass(frozen=True)
class Plan:
    name: str
    """No other step has it, since MPI libraries name their shared memory after it."""

    offer: Offer
    nodes: list[str]
    ranks: list[list[int]]
    """Of each node. A node's index in these two lists is its place."""

    @property
    def size(self) -> int:
        return sum(map(len, self.ranks))

    def places(self) -> list[int]:
        """Of each rank."""
        found = {rank: place for place, ranks in enumerate(self.ranks) for rank in ranks}
        return [found[rank] for rank in range(len(found))]
