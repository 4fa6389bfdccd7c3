"""An mpi4py program that knows nothing of its launcher."""

from mpi4py import MPI

world = MPI.COMM_WORLD
library = MPI.get_vendor()[0]
print(f"{library}: rank {world.rank} of {world.size}, squares {world.allgather(world.rank**2)}")
