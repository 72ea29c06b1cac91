! As world.c, without its waits and faults.
program world
    implicit none
    include 'mpif.h'
    integer :: rank, ranks, node, near, before, after, error
    call MPI_Init(error)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
    call MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, node, error)
    call MPI_Comm_size(node, near, error)
    before = rank + 1
    call MPI_Allreduce(before, after, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
    before = before * after
    call MPI_Allreduce(before, after, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
    if (rank == 0) print '(3(a, i0))', 'size ', ranks, ' near ', near, ' sum ', after
    call MPI_Comm_free(node, error)
    call MPI_Finalize(error)
end program
