// `heat` as a plain MPI program, which survives nothing: heat SIDE STEPS ALPHA IN.npy OUT.npy
// It has the same inner loop as kernels/heat.cu. The files' headers are 128 bytes long.

#include <fcntl.h>
#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { HEADER = 128 };

static void need(int holds) {
    if (!holds) MPI_Abort(MPI_COMM_WORLD, 1);
}

// In huge pages, and with the two copies half a page out of step, as mesh has them.
static double *rows_at(size_t bytes, size_t offset) {
    char *pages = mmap(NULL, bytes + 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    need(pages != MAP_FAILED);
    madvise(pages, bytes, MADV_HUGEPAGE);
    return (double *)(pages + 64 + offset);
}

static void diffuse(const double *restrict u, double *restrict next, long side, double alpha) {
    for (long j = 0; j < side; j++) {
        next[j] = u[j] + alpha * (u[j - side] + u[j + side] + u[j - 1] + u[j + 1] - 4 * u[j]);
    }
    next[0] = u[0], next[side - 1] = u[side - 1];
}

int main(int count, char **words) {
    int rank, ranks;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    need(count == 6);
    long side = atol(words[1]), steps = atol(words[2]), row = side * sizeof(double);
    long first = side * rank / ranks, rows = side * (rank + 1) / ranks - first;
    double alpha = atof(words[3]);
    double *now = rows_at((rows + 2) * row, 0) + side, *next = rows_at((rows + 2) * row, 2048) + side;
    int above = rank > 0 ? rank - 1 : MPI_PROC_NULL, below = rank + 1 < ranks ? rank + 1 : MPI_PROC_NULL;

    char header[HEADER];
    int in = open(words[4], O_RDONLY), out = open(words[5], O_WRONLY | O_CREAT, 0600);
    need(read(in, header, HEADER) == HEADER && pread(in, now, rows * row, HEADER + first * row) == rows * row);
    for (long step = 0; step < steps; step++) {
        MPI_Request requests[4];
        MPI_Irecv(now - side, side, MPI_DOUBLE, above, 0, MPI_COMM_WORLD, &requests[0]);
        MPI_Irecv(now + rows * side, side, MPI_DOUBLE, below, 0, MPI_COMM_WORLD, &requests[1]);
        MPI_Isend(now, side, MPI_DOUBLE, above, 0, MPI_COMM_WORLD, &requests[2]);
        MPI_Isend(now + (rows - 1) * side, side, MPI_DOUBLE, below, 0, MPI_COMM_WORLD, &requests[3]);
        MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
        for (long i = 0; i < rows; i++) {
            if (first + i == 0 || first + i == side - 1) memcpy(next + i * side, now + i * side, row);
            else diffuse(now + i * side, next + i * side, side, alpha);
        }
        double *last = now;
        now = next, next = last;
    }
    need(write(out, header, HEADER) == HEADER && pwrite(out, now, rows * row, HEADER + first * row) == rows * row);
    need(fsync(out) == 0);
    return MPI_Finalize();
}
