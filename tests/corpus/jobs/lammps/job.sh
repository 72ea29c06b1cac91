# Ranks that spin while they wait would crawl on a busy machine.
mpirun -np 2 --oversubscribe --mca mpi_yield_when_idle 1 lmp -in melt.in -var size "$1"
