"""Training that outlives a rank or a machine. PyTorch finds the backend "mesh" by itself."""

from meshd.torch._replicas import Replicas

__all__ = ["Replicas"]
