"""MPI's calls beyond one world. Each prints whether it worked or was refused."""

import os
import sys
from array import array

import mpi4py

act = sys.argv[1]
mpi4py.rc.initialize = act != "session"
from mpi4py import MPI


def session():
    session = MPI.Session.Init()
    try:
        comm = MPI.Intracomm.Create_from_group(session.Create_group("mpi://WORLD"), "edges")
        total = array("i", [comm.rank])
        comm.Allreduce(MPI.IN_PLACE, total)
        assert total[0] == 6
        comm.Free()
    finally:
        session.Finalize()


def connect():
    world = MPI.COMM_WORLD
    half = world.Split(world.rank % 2)
    port = world.bcast(MPI.Open_port() if world.rank == 0 else None)
    both = half.Connect(port) if world.rank % 2 else half.Accept(port)
    assert both.allreduce(1) == 2
    both.Disconnect()


def spawn():
    MPI.COMM_WORLD.Spawn("true")


def spawn_multiple():
    MPI.COMM_WORLD.Spawn_multiple(["true", "true"])


def publish():
    MPI.Publish_name("edges", MPI.Open_port())


def desert():
    MPI.COMM_WORLD.allreduce(1)
    if MPI.COMM_WORLD.rank == 1:
        os._exit(0)
    MPI.COMM_WORLD.Barrier()


def leave():
    MPI.COMM_WORLD.Barrier()
    MPI.Finalize()
    print("worked")
    os._exit(0)


try:
    globals()[act]()
    print("worked")
except (MPI.Exception, NotImplementedError):
    print("refused")
