"""What PyTorch's own suite leaves out, on three ranks. At the end rank 2 hangs, and then dies."""

import os
import signal
import unittest
from datetime import timedelta

import torch
import torch.distributed as dist


def failure_of(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)
    raise AssertionError("the call did not fail")


def join(attempt):
    store = f"file://{os.environ['STORES']}/store-{attempt}"
    dist.init_process_group("mesh", store, rank=rank, world_size=3)


rank = int(os.environ["RANK"])
join(0)
dist.barrier()
dist.destroy_process_group()
join(1)
ops = dist.ReduceOp
for dtype in (torch.int8, torch.uint8, torch.int16, torch.float16, torch.bfloat16, torch.float64):
    for op, wanted in ((ops.SUM, 9), (ops.AVG, 3), (ops.PRODUCT, 24), (ops.MIN, 2), (ops.MAX, 4)):
        tensor = torch.full((5,), rank + 2, dtype=dtype)
        dist.all_reduce(tensor, op)
        assert tensor.tolist() == [wanted] * 5, (dtype, op)
for op, wanted in ((ops.BAND, 8), (ops.BOR, 11), (ops.BXOR, 11)):
    number, flag = torch.tensor(8 + rank), torch.tensor(rank > 0)
    dist.all_reduce(number, op)
    dist.all_reduce(flag, op)
    assert (number, flag) == (wanted, op == ops.BOR), op

# A call that is waited for takes a quicker way, if its tensors are just what their bytes say.
whole = torch.arange(6.0) + 1
for make in (
    lambda part: part,
    torch.nn.Parameter,
    lambda part: torch.cat([part, part])[2:],
    lambda part: part.repeat_interleave(2)[::2],
    lambda part: torch._neg_view(-part),
    lambda part: part.as_strided((1, 2), (7, 1)),
):
    for out in (torch.zeros(6), torch.zeros(12)[::2]):
        dist.all_gather_single(out, make(whole.chunk(3)[rank].clone()))
        assert out.tolist() == whole.tolist(), out
square = torch.zeros(3, 2).T
dist.all_gather_single(square, whole.chunk(3)[rank])
assert square.flatten().tolist() == whole.tolist()
for start in (0, 1):
    freed = torch.zeros(start + 2)[start:]
    freed.untyped_storage().resize_(0)
    with unittest.TestCase().assertRaisesRegex(ValueError, "storage was freed"):
        dist.all_gather_single(torch.zeros(6), freed)
with unittest.TestCase().assertRaisesRegex(TypeError, "differ in type"):
    dist.all_gather_single(torch.zeros(6, dtype=torch.int32), torch.zeros(2))

# Strided tensors, and a poll in place of a wait.
square = torch.arange(9.0).view(3, 3)
work = dist.all_reduce(square[:, 1], async_op=True)
while not work.is_completed():
    pass
assert square.tolist() == [[0, 3, 2], [3, 12, 5], [6, 21, 8]]

got = torch.empty(3 * (rank + 1), 2)
dist.all_to_all_single(got, torch.full((6, 2), float(rank)), [rank + 1] * 3, [1, 2, 3])
assert got[:, 0].tolist() == [source for source in range(3) for _ in range(rank + 1)]
parts = [torch.empty(source) for source in range(3)]
dist.all_gather(parts, torch.ones(rank))
assert torch.cat(parts).tolist() == [1] * 3
whole = torch.arange(6.0)
dist.reduce_scatter_single(whole[:2], whole)
assert whole[:2].tolist() == [6 * rank, 6 * rank + 3]

groups = [dist.new_group([0, 1, 2]) for _ in range(256)]
ones = [torch.ones(1) for _ in groups]
for one, group in zip(ones, groups, strict=True):
    dist.all_reduce(one, group=group, async_op=True)
for group in groups:
    dist.barrier(group)
assert torch.cat(ones).tolist() == [3] * 256

impatient, rest = dist.new_group(timeout=timedelta(seconds=2)), dist.new_group([0, 1])
if rank == 2:
    dist.barrier()
    dist.recv(torch.empty(1), 0)
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
late = failure_of(lambda: dist.barrier(impatient))
dist.barrier(rest)
future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
if rank == 0:
    dist.send(torch.ones(1), 2)
lost = failure_of(future.wait)
assert "timeout" in late and "rank 2 on " in lost and "(member 1" in lost and "lost" in lost, lost
dist.destroy_process_group()
print("survived")
