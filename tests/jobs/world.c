// An MPI program that knows nothing of its launcher. Its argument says how rank 1 misbehaves.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LARGE = 1 << 18 };

int main(int argc, char **argv) {
    const char *act = argc > 1 ? argv[1] : "";
    int rank, size, neighbours, found, *app;
    MPI_Comm node;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &app, &found);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &neighbours);
    MPI_Barrier(MPI_COMM_WORLD);

    if (rank == 1 && !strcmp(act, "exit")) _exit(3);
    if (rank == 1 && !strcmp(act, "leave")) _exit(0);
    if (rank == 1 && !strcmp(act, "abort")) MPI_Abort(MPI_COMM_WORLD, 7);

    long *values = malloc(LARGE * sizeof *values), total = 0;
    for (long i = 0; i < LARGE; i++) values[i] = i * (rank + 1);
    MPI_Allreduce(MPI_IN_PLACE, values, LARGE, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    for (long i = 0; i < LARGE; i++) total += values[i];
    printf("rank %d of %d, app %d, %d here, total %ld\n", rank, size, found ? *app : -1, neighbours, total);
    return MPI_Finalize();
}
