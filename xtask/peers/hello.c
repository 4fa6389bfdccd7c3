// The least MPI program. It fails unless the world has as many ranks as its argument says.

#include <mpi.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int size;
    MPI_Init(&argc, &argv);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Finalize();
    return size != atoi(argv[1]);
}
