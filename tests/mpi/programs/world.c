/* Sums over the world before and after it waits for the file that its argument names.
 * With FAULT set, the last rank fails in between, while the others wait for it. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size, near, before, after;
    const char *fault = getenv("FAULT");
    MPI_Comm node;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &near);
    int own = rank + 1;
    MPI_Allreduce(&own, &before, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (fault && rank == size - 1) {
        if (!strcmp(fault, "abort")) MPI_Abort(MPI_COMM_WORLD, 7);
        raise(SIGKILL);
    }
    if (argc > 1) {
        FILE *starts = fopen("starts", "a");
        fputc('x', starts);
        fclose(starts);
        for (int any; access(argv[1], F_OK); usleep(100000)) /* Its last send may be unsent. */
            MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &any, MPI_STATUS_IGNORE);
    }
    own *= before;
    MPI_Allreduce(&own, &after, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("size %d near %d sum %d\n", size, near, after);
    MPI_Comm_free(&node);
    return MPI_Finalize();
}
