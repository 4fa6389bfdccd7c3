"""The backend "mesh" of `torch.distributed`: each process group is a fixed group of ranks."""

from __future__ import annotations

import contextlib
import os
import secrets
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import accumulate
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch._C._distributed_c10d import AllgatherOptions, Backend, _DistributedBackendOptions

from meshd import _native
from meshd._calls import Kind
from meshd._errors import Error, RankError
from meshd._ranks import InFlight, joined
from meshd.torch._collectives import Collectives, arithmetic
from meshd.torch._process_group import ProcessGroup, latest
from meshd.torch._profiling import Event
from meshd.torch._tensors import Span, Staging
from meshd.torch._work import Finisher, Work

if TYPE_CHECKING:
    from meshd._native import _Call as Call

T = TypeVar("T")

NAME = "mesh"
DEVICES = ["cpu", "cuda"]

# The default process group's, of which the others are subgroups.
_world: _native.FixedGroup | None = None


def register() -> None:
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=DEVICES)


def create(options: _DistributedBackendOptions, _: object = None) -> Backend | dist.ProcessGroup:
    backend = MeshBackend(options)
    # Beside another backend, as in "cpu:mesh,cuda:nccl", the process group is PyTorch's own.
    if options.process_group is not None and options.process_group.name() != "custom":
        return backend
    return ProcessGroup(options.store, backend, DEVICES)


def _join(options: _DistributedBackendOptions, timeout: float) -> _native.FixedGroup:
    proposed = f"{os.environ.get('MESH_JOB', '')}/torch-{secrets.token_hex(4)}".lstrip("/")
    name = options.store.compare_set(NAME, "", proposed).decode()
    place = (options.group_rank, options.group_size)
    try:
        group = _native.FixedGroup((name, place, None, timeout, None))
    except Error as error:
        raise dist.DistBackendError(str(error)) from error
    joined.add(group)
    return group


class MeshBackend(Backend):
    """PyTorch gives each collective a list of one tensor, unless it is coalesced."""

    # PyTorch's own answers to these would call themselves until the stack overflows.
    supports_coalescing = supports_reconfigure = supports_shrinking = False
    supports_splitting = supports_time_estimate = supports_window = False

    def __init__(self, options: _DistributedBackendOptions) -> None:
        global _world
        super().__init__(options.group_rank, options.group_size)
        timeout = options.timeout.total_seconds()
        self._options = Backend.Options(NAME, options.timeout)
        self._in_flight, self._finisher = InFlight(), Finisher()
        self._last_collective: Callable[[], _native.Pending | None] = lambda: None
        ranks = options.global_ranks_in_group
        self._is_subgroup = bool(ranks) and _world is not None
        if _world is not None and ranks:
            self._group = _world.subgroup(options.group_id, ranks)
        else:
            self._group = _join(options, timeout)
        self.collectives = Collectives(self._group, timeout)
        if not ranks:
            _world = self._group

    def getBackendName(self) -> str:
        return NAME

    @property
    def options(self) -> Backend.Options:
        return self._options

    def set_timeout(self, timeout: timedelta) -> None:
        self.collectives.timeout, self._options._timeout = timeout.total_seconds(), timeout

    def _set_sequence_number_for_group(self) -> None:
        self.collectives.count = 0

    def _get_sequence_number_for_group(self) -> int:
        return self.collectives.count

    def shutdown(self) -> None:
        self._end(cleanly=True)

    def abort(self) -> None:
        self._end(cleanly=False)

    def _end(self, *, cleanly: bool) -> None:
        global _world
        # As with Gloo, a collective that was started ends even if nobody waits for it.
        if cleanly and (last := self._last_collective()):
            with contextlib.suppress(Error):
                last.wait(self.collectives.timeout, True)
        self._in_flight = InFlight()
        if not self._is_subgroup:
            self._group.leave(cleanly)
            _world = None if _world is self._group else _world
        self._finisher.stop()

    def _launch(
        self, calls: Sequence[Call], staging: Staging, outputs: list[Tensor], opts: Any
    ) -> Work | None:
        """`opts` is None for a send or a receive."""
        timeout = self.collectives.timeout
        if opts is not None:
            self.collectives.count += 1
            timeout = self.collectives.timeout_of(opts)
        if calls and _profiler_enabled():
            staging.event = Event(calls[0][0], calls[0][3], staging.inputs or outputs)
        try:
            if opts is not None and not opts.asyncOp:
                for call in calls:
                    self._group.run(call, timeout)
                staging.finish()
                return None
            pending = [self._in_flight.add(self._group.start(call, staging)) for call in calls]
        except Error as error:
            raise dist.DistBackendError(str(error)) from error
        finisher = None if opts is None else self._finisher
        if finisher and pending:
            self._last_collective = weakref.ref(pending[-1])
        work = Work(pending, staging, outputs, timeout, self._in_flight, finisher)
        latest.work = weakref.ref(work)
        return work

    def barrier(self, opts: Any) -> Work | None:
        return self._launch([_call(Kind.BARRIER, [], [])], Staging(), [], opts)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Any barrier names the late ranks. This one's errors begin as PyTorch documents."""
        try:
            self._group.run(_call(Kind.BARRIER, [], []), opts.timeout.total_seconds())
        except RankError as error:
            start = f"Rank {', '.join(map(str, error.ranks))} failed to pass"
            if not opts.timeout:
                start = f"Rank {self.rank()} timed out in"
            raise dist.DistBackendError(f"{start} monitoredBarrier: {error}") from error

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work | None:
        staging, root = Staging(), opts.rootRank
        stage = staging.input if root == self.rank() else staging.output
        calls = [_call(Kind.BROADCAST, [], [stage(_only(tensors))], root)]
        return self._launch(calls, staging, tensors, opts)

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        if _only(tensors).is_sparse:
            return self.allreduce_sparse(tensors, opts)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work | None:
        staging, calls = Staging(), []
        for tensor in tensors:
            data = [staging.both(tensor)]
            calls.append(_reduction(Kind.ALL_REDUCE, opts, tensor, data, data))
        return self._launch(calls, staging, tensors, opts)

    def allreduce_sparse(self, tensors: list[Tensor], opts: Any) -> Work | None:
        """Every rank gathers all entries, and adds them up."""
        if opts.reduceOp.op != dist.ReduceOp.SUM:
            raise ValueError("sparse tensors can only be summed; use to_dense()")
        own = _only(tensors).coalesce()
        counts = [int(it) for it in self._gather_rows(torch.tensor([own._nnz()]), None)]
        indices = self._gather_rows(own.indices().T, counts).T
        total = torch.sparse_coo_tensor(
            indices, self._gather_rows(own.values(), counts), own.shape, check_invariants=False
        )
        with torch.no_grad():
            tensors[0].copy_(total.coalesce())
        return self._launch([], Staging(), tensors, opts)

    def _gather_rows(self, own: Tensor, counts: list[int] | None) -> Tensor:
        counts = counts or [1] * self.size()
        rows = own.new_empty(sum(counts), *own.shape[1:])
        waits = AllgatherOptions()
        waits.asyncOp = False
        self.allgather([list(rows.split(counts))], [own], waits)
        return rows

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        staging, tensor, root = Staging(), _only(tensors), opts.rootRank
        data = [staging.both(tensor) if root == self.rank() else staging.input(tensor)]
        calls = [_reduction(Kind.REDUCE, opts, tensor, data, data, root)]
        return self._launch(calls, staging, tensors, opts)

    def allgather(self, lists: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work | None:
        staging, outputs = Staging(), self._one_each(_only(lists), _only(tensors))
        call = _call(Kind.ALL_GATHER, [staging.input(tensors[0])], [*map(staging.output, outputs)])
        return self._launch([call], staging, outputs, opts)

    def allgather_coalesced(
        self, lists: list[list[Tensor]], tensors: list[Tensor], opts: Any
    ) -> Work | None:
        """It has a list for each rank, with a tensor for each input."""
        staging, calls = Staging(), []
        for tensor, column in zip(tensors, zip(*lists, strict=True), strict=True):
            outputs = [staging.output(it) for it in self._one_each(list(column), tensor)]
            calls.append(_call(Kind.ALL_GATHER, [staging.input(tensor)], outputs))
        return self._launch(calls, staging, [it for row in lists for it in row], opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any
    ) -> Work | None:
        staging, calls = Staging(), []
        for output, tensor in zip(outputs, tensors, strict=True):
            _check_types([output], tensor)
            calls.append(_call(Kind.ALL_GATHER, [staging.input(tensor)], [staging.output(output)]))
        return self._launch(calls, staging, outputs, opts)

    def gather(self, lists: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work | None:
        staging, tensor, root = Staging(), _only(tensors), opts.rootRank
        outputs = self._one_each(_only(lists), tensor) if root == self.rank() else []
        call = _call(Kind.GATHER, [staging.input(tensor)], [*map(staging.output, outputs)], root)
        return self._launch([call], staging, outputs, opts)

    def scatter(self, tensors: list[Tensor], lists: list[list[Tensor]], opts: Any) -> Work | None:
        staging, tensor, root = Staging(), _only(tensors), opts.rootRank
        inputs = self._one_each(_only(lists), tensor) if root == self.rank() else []
        call = _call(Kind.SCATTER, [*map(staging.input, inputs)], [staging.output(tensor)], root)
        return self._launch([call], staging, tensors, opts)

    def reduce_scatter(
        self, tensors: list[Tensor], lists: list[list[Tensor]], opts: Any
    ) -> Work | None:
        staging, tensor = Staging(), _only(tensors)
        inputs = [staging.input(it) for it in self._one_each(_only(lists), tensor)]
        call = _reduction(Kind.REDUCE_SCATTER, opts, tensor, inputs, [staging.output(tensor)])
        return self._launch([call], staging, tensors, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any
    ) -> Work | None:
        staging, calls = Staging(), []
        for output, tensor in zip(outputs, tensors, strict=True):
            _check_types([output], tensor)
            spans = [staging.input(tensor)], [staging.output(output)]
            calls.append(_reduction(Kind.REDUCE_SCATTER, opts, tensor, *spans))
        return self._launch(calls, staging, outputs, opts)

    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any) -> Work | None:
        staging = Staging()
        inputs = [staging.input(it) for it in self._one_each(tensors, tensors[0])]
        spans = [staging.output(it) for it in self._one_each(outputs, tensors[0])]
        return self._launch([_call(Kind.ALL_TO_ALL, inputs, spans)], staging, outputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any,
    ) -> Work | None:
        _check_types([output], tensor)
        staging = Staging()
        inputs = self._split(staging.input(tensor), len(tensor), input_rows)
        outputs = self._split(staging.output(output), len(output), output_rows)
        return self._launch([_call(Kind.ALL_TO_ALL, inputs, outputs)], staging, [output], opts)

    def _split(self, whole: Span, rows: int, counts: list[int]) -> list[Span]:
        counts = counts or [rows // self.size()] * self.size()
        if len(counts) != self.size() or sum(counts) != rows or min(counts) < 0:
            raise ValueError(f"{rows} rows do not split as {counts} among {self.size()} ranks")
        sizes = [count * whole[1] // max(rows, 1) for count in counts]
        return list(zip(accumulate(sizes, initial=whole[0]), sizes, strict=False))

    def send(self, tensors: list[Tensor], to: int, tag: int) -> Work | None:
        staging = Staging()
        call = _call(Kind.SEND, [staging.input(_only(tensors))], [], to, tag)
        return self._launch([call], staging, tensors, None)

    def recv(self, tensors: list[Tensor], source: int | None, tag: int) -> Work | None:
        # A message may be shorter than the tensor, whose rest then stays as it is.
        staging = Staging()
        call = _call(Kind.RECEIVE, [], [staging.both(_only(tensors))], source, tag)
        return self._launch([call], staging, tensors, None)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work | None:
        return self.recv(tensors, None, tag)

    def _one_each(self, tensors: list[Tensor], like: Tensor) -> list[Tensor]:
        if len(tensors) != self.size():
            raise ValueError(f"the list has {len(tensors)} tensors; give one for each rank")
        _check_types(tensors, like)
        return tensors


def _only(items: list[T]) -> T:
    if len(items) != 1:
        raise ValueError(f"the call takes one tensor, and got {len(items)}; make a call for each")
    return items[0]


def _check_types(tensors: list[Tensor], like: Tensor) -> None:
    if any(tensor.dtype != like.dtype for tensor in tensors):
        raise TypeError(f"the call's tensors differ in type; make them all {like.dtype}")


def _call(
    kind: Kind, inputs: list[Span], outputs: list[Span], rank: int | None = None, tag: int = 0
) -> Call:
    return kind, 0, 0, rank, tag % 2**64, inputs, outputs


def _reduction(
    kind: Kind,
    opts: Any,
    tensor: Tensor,
    inputs: list[Span],
    outputs: list[Span],
    root: int | None = None,
) -> Call:
    return kind, *arithmetic(opts, tensor.dtype), root, 0, inputs, outputs
