"""What training loops do beside the usual, on two ranks. Each result is checked by arithmetic."""

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

import meshd
import meshd.torch
from meshd.torch import _gradients

model = torch.nn.Embedding(2, 2, _weight=torch.zeros(2, 2), sparse=True)
optimizer = torch.optim.SGD(model.parameters(), 1)
with meshd.torch.Replicas(model, optimizer, name="sparse") as replicas:
    model(torch.tensor([replicas.rank])).sum().backward()
    replicas.average()
    assert model.weight.grad.is_sparse
    replicas.step()
    assert model.weight.tolist() == [[-0.5] * 2] * 2

model = torch.nn.Linear(1, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), 1)
torch.nn.init.zeros_(model.weight)
with meshd.torch.Replicas(model, optimizer) as replicas:
    own = torch.tensor([2.0 + 4 * replicas.rank])
    model(own).backward()
    replicas.step()
    assert model.weight == -4

    for _ in range(2):
        model(own).backward()
        model.weight.grad.data.clamp_(max=4)
        replicas.step()
    assert model.weight == -10

    model(own).backward()
    replicas.step(optimize=False)
    if replicas.rank == 1:
        model(own).backward()
    replicas.step()
    assert (model.weight, model.weight.grad, replicas.steps, replicas.size) == (-16, None, 5, 1)

    try:
        meshd.torch.Replicas(model, optimizer, name="second").__enter__()
        raise AssertionError("a second would deadlock after a restart")
    except meshd.MisuseError:
        pass

# Going on from a checkpoint, which only rank 0 has.
replicas = meshd.torch.Replicas(model, optimizer, name="resumed")
if replicas.rank == 0:
    model.load_state_dict({"weight": torch.tensor([[100.0]])})
    replicas.steps = 70
with replicas:
    model(own).backward()
    replicas.step()
    assert (model.weight, replicas.steps) == (96, 71)

# A gradient that was sent during backward, and is changed before the step.
_gradients.BUCKET_BYTES = 1
model = torch.nn.ParameterList([torch.zeros(1), torch.zeros(1)])
with meshd.torch.Replicas(model, torch.optim.SGD(model.parameters(), 1), name="early") as replicas:
    for _ in range(2):
        ((model[0] + model[1]) * (2 + 4 * replicas.rank)).backward()
        for parameter in model:
            parameter.grad.data.clamp_(max=4)
        replicas.step()
    assert [it.item() for it in model] == [-6, -6]

# In each bucket by turns: a gradient that no rank has, and one that only rank 1 has.
model = torch.nn.ParameterList([torch.zeros(1) for _ in range(3)])
with meshd.torch.Replicas(model, torch.optim.SGD(model.parameters(), 1), name="some") as replicas:
    for unused in range(3):
        used = [it for index, it in enumerate(model) if index != unused]
        (2 * sum(used[: 1 + replicas.rank])).backward()
        replicas.average()
        wanted = [2, 1]
        wanted.insert(unused, None)
        assert [it.grad and it.grad.item() for it in model] == wanted
        replicas.step()

# Its callbacks make collectives, and wait for them.
dist.init_process_group("mesh")
ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
ddp.register_comm_hook(powerSGD_hook.PowerSGDState(None, 1, 2), powerSGD_hook.powerSGD_hook)
for _ in range(10):
    ddp(torch.randn(4, 64)).sum().backward()
gradients = [torch.empty(64, 64) for _ in range(2)]
dist.all_gather(gradients, ddp.module.weight.grad)
assert torch.equal(*gradients)
