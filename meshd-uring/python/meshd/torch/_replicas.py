"""Data-parallel training in an elastic group."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from meshd import _native
from meshd._calls import Kind
from meshd._errors import EvictedError, MisuseError, RankError
from meshd._ranks import joined
from meshd.torch import _state, _training_state
from meshd.torch._gradients import Gradients
from meshd.torch._tensors import span

# In seconds.
_LINGER = 30.0
"""How long finished ranks wait for one that is being restarted, to give it their weights."""
_LINGER_PAUSE = 0.05
_RESTART_WAIT = 60.0
"""How long a restarted rank that finds nobody training waits for the others to be restarted too."""
_FINISHED_WAIT = 1.0
"""The same, once some rank has finished."""

_open: set[Replicas] = set()


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> object: ...


class Replicas:
    """Trains one model on all ranks of a `mesh run` job, and goes on when a rank or a machine dies.

    ```python
    with meshd.torch.Replicas(model, optimizer) as replicas:
        while replicas.steps < 1000:
            loss(model, batch(replicas.steps, replicas.rank)).backward()
            replicas.step()
    ```

    Entering the block gives this rank the others' state: rank 0's at the start, and a survivor's
    after a restart. So count the steps by `steps`.
    """

    rank: int
    """This process's rank in its job, which a restart keeps."""
    steps: int
    """How many steps the model has taken."""
    size: int
    """How many ranks had gradients in the last step."""
    ranks: tuple[int, ...]
    """The ranks that took the last step."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        extra: Mapping[str, Stateful] | None = None,
        name: str = "replicas",
        timeout: float | None = 1800.0,
    ) -> None:
        """
        Args:
            model: The plain model, not wrapped in `DistributedDataParallel`.
            optimizer: Its `step` must need no closure.
            extra: Anything else with a `state_dict` that a restarted rank needs, by name.
                Change it only after `step` and before the loop's next turn.
            name: Of the group, for a job that trains one model after another.
            timeout: A rank that keeps the others waiting for so many seconds is an error.
        """
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise TypeError("Replicas averages the gradients itself; pass the model without DDP")
        self._model, self._optimizer, self._extra = model, optimizer, dict(extra or {})
        self._name, self._timeout = name, timeout
        self.rank, self.steps, self.size, self.ranks = _number("MESH_RANK"), 0, 0, ()
        self._joined: _native.ElasticGroup | None = None
        self._attempt: _native.FixedGroup | None = None
        self._is_averaged = self._has_finished = False
        self._gradients = Gradients([], self._begin)
        self._parameters = [*model.parameters()]
        saved = model.state_dict().keys()
        buffers = [name.rpartition(".") for name, _ in model.named_buffers() if name in saved]
        self._buffers = [(model.get_submodule(path), leaf) for path, _, leaf in buffers]

    def __enter__(self) -> Self:
        if _open:
            raise MisuseError(
                "a rank can be in one Replicas at a time; put the models in one ModuleDict, and "
                "further optimizers in `extra`"
            )
        has_finished = _number("MESH_FINISHED_RANKS") > 0
        is_restart = _number("MESH_RANK_RESTART") > 0
        wait = (_FINISHED_WAIT if has_finished else _RESTART_WAIT) if is_restart else None
        while self._joined is None:
            try:
                spec = (self._name, None, None, self._timeout, wait)
                self._joined = _native.ElasticGroup(spec, None)
            except EvictedError:
                continue
            except RankError as error:
                if not (has_finished and error.kind == "absent"):
                    raise
                # To go on would be to train, or to save, weights that are not the others'.
                print(
                    f"meshd: the training ended before rank {self.rank} was back", file=sys.stderr
                )
                raise SystemExit(0) from None
        joined.add(self._group)
        _open.add(self)
        try:
            self._catch_up()
            self._has_finished = False
        except BaseException:
            self._leave(cleanly=False)
            raise
        if is_restart and self.steps == 0:
            print(f"meshd: rank {self.rank} starts again from step 0", file=sys.stderr)
        if not self.ranks:
            self.ranks = tuple(self._group.present())
            self.size = len(self.ranks)
        self._follow_parameters()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None and self._attempt is None:
                self._has_finished = True
                with contextlib.suppress(EvictedError, RankError):
                    self._linger()
        finally:
            self._leave(cleanly=error is None)

    def step(self, *, optimize: bool = True) -> None:
        """Averages the ranks' gradients, steps the optimizer, and zeroes them.

        Args:
            optimize: False leaves the optimizer alone, for code that has stepped it since
                `average`, or that skips a step on what it found in the averages.
        """
        self.average()
        # A rank that was evicted may come back to find that the others have taken the last step.
        if not self._has_finished:
            if optimize:
                self._optimizer.step()
            self.steps += 1
        self._gradients.drop()
        self._is_averaged = self._has_finished = False

    def average(self) -> None:
        """The first half of `step`, for code that clips or looks at the averaged gradients."""
        while not (self._is_averaged or self._has_finished):
            try:
                self._try_to_average()
            except EvictedError:
                self._enter_again()
            finally:
                self._attempt = None
                self._gradients.give_up()

    @property
    def _group(self) -> _native.ElasticGroup:
        if self._joined is None:
            raise MisuseError("the replicas have not joined; use them in a `with` block")
        return self._joined

    def _leave(self, *, cleanly: bool) -> None:
        self._gradients.close()
        self._gradients = Gradients([], self._begin)
        self._group.leave(cleanly)
        self._joined = self._attempt = None
        self._has_finished = False
        _open.discard(self)

    def _begin(self) -> _native.FixedGroup | None:
        """Newcomers get the state only now, so that it has what followed the last step."""
        if self._is_averaged:
            raise MisuseError("backward ran after average(); call step() first")
        # Taking a state in the middle of backward would spoil that.
        while self._attempt is None and self._group.has_state():
            if not self._group.has_newcomers():
                self._follow_parameters()
                self._attempt = self._group.everyone()
                break
            try:
                self._hand_over()
            except EvictedError:
                break
        return self._attempt

    def _try_to_average(self) -> None:
        while self._group.has_newcomers():
            self._hand_over()
        if self._has_finished:
            return
        if self._attempt is None:
            self._follow_parameters()
        group = self._attempt or self._group.everyone()
        ranks, buffers = self._group.present(), self._pack_buffers()
        is_done = False
        with _surviving_a_loss():
            is_current = self._gradients.average(group, self._timeout)
            if buffers is not None:
                group.run((Kind.BROADCAST, 0, 0, 0, 0, [], [span(buffers)]), self._timeout)
            is_done = is_current
        # If other parameters are trained now, those were the wrong buckets.
        is_done &= not self._follow_parameters()
        if self._group.vote(is_done, self._timeout):
            self.ranks, self.size = tuple(ranks), self._gradients.adopt(len(ranks))
            self._is_averaged = True
            if buffers is not None and group.rank != 0:
                self._unpack_buffers(buffers)

    def _follow_parameters(self) -> bool:
        """Says whether others are trained now than before."""
        groups = self._optimizer.param_groups
        everything = [*self._parameters, *(it for group in groups for it in group["params"])]
        trained = {id(it): it for it in everything if it.requires_grad or it.grad is not None}
        has_changed = [*trained] != [id(it) for it in self._gradients.parameters]
        if has_changed:
            self._gradients.close()
            self._gradients = Gradients([*trained.values()], self._begin)
        return has_changed

    def _pack_buffers(self) -> Tensor | None:
        """As under DDP, all ranks take those of the lowest, such as its batch statistics."""
        buffers = [getattr(module, leaf).detach() for module, leaf in self._buffers]
        pieces = [buffer.contiguous().view(-1).view(torch.uint8).cpu() for buffer in buffers]
        return torch.cat(pieces) if pieces else None

    def _unpack_buffers(self, packed: Tensor) -> None:
        buffers = [getattr(module, leaf).detach() for module, leaf in self._buffers]
        for buffer, piece in zip(buffers, packed.split([it.nbytes for it in buffers]), strict=True):
            buffer.copy_(piece.clone().view(buffer.dtype).view(buffer.shape))

    def _enter_again(self) -> None:
        while True:
            with contextlib.suppress(EvictedError):
                return self._group.enter_bare()

    def _catch_up(self) -> None:
        while self._group.has_newcomers():
            try:
                self._hand_over()
            except EvictedError:
                self._enter_again()

    def _hand_over(self) -> None:
        """One try, as the donor, a newcomer or a bystander."""
        is_done = False
        with _surviving_a_loss():
            if found := self._group.hand_over_group():
                group, donor = found
                if group.rank == donor:
                    _state.give(group, self._state(), self._timeout)
                else:
                    self._load(_state.take(group, donor, self._timeout))
            is_done = True
        self._group.vote(is_done, self._timeout)

    def _state(self) -> dict[str, Any]:
        return {
            "progress": (self.steps, self.size, self.ranks, self._has_finished),
            "training": _training_state.describe(self._model, self._optimizer),
            "extra": {name: thing.state_dict() for name, thing in self._extra.items()},
        }

    def _load(self, state: dict[str, Any]) -> None:
        if state["extra"].keys() != self._extra.keys():
            raise ValueError(f"another rank has the extras {[*state['extra']]}; give all the same")
        _training_state.restore(self._model, self._optimizer, state["training"])
        for name, thing in self._extra.items():
            thing.load_state_dict(state["extra"][name])
        self.steps, self.size, self.ranks, self._has_finished = state["progress"]
        # They are those of the weights that were just replaced.
        self._gradients.drop()

    def _linger(self) -> None:
        until = time.monotonic() + (_LINGER if _number("MESH_RESTART_RANKS") else 0)
        while True:
            while self._group.has_newcomers():
                self._hand_over()
            if not self._group.missing() or time.monotonic() >= until:
                return
            time.sleep(_LINGER_PAUSE)
            self._group.vote(True, _LINGER)


@contextlib.contextmanager
def _surviving_a_loss() -> Iterator[None]:
    try:
        yield
    except RankError as error:
        if error.kind != "lost":
            raise


def _number(variable: str) -> int:
    return int(os.environ.get(variable, "0"))
