"""What a forward pass leaves for its loss.

A pass is one call of a watched model. Each layer stores its calls of that pass in
its record, and the loss takes them from there. A layer that is called on its own
cannot know where a pass begins, so each such call is a pass.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.module_tracker import ModuleTracker

T = TypeVar("T")
_TRACKER = ModuleTracker()
_WATCH = "_bls_watch"


def is_recomputing() -> bool:
    """Whether activation checkpointing is running a pass for the second time."""
    return not torch.compiler.is_compiling() and _TRACKER.is_bw


def is_exporting() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def _detached(out: Any) -> Any:
    if isinstance(out, dict):
        return {key: _detached(value) for key, value in out.items()}
    return out.detach() if isinstance(out, Tensor) else None


class Pass(Generic[T]):
    """One module's calls in one pass."""

    def __init__(self, training: bool, model: Module | None, displaced: bool) -> None:
        self.calls: list[T] = []
        self.training, self.has_grad = training, torch.is_grad_enabled()
        self.model, self.is_watched = model, model is not None
        self.displaced = displaced  # whether no loss had taken the pass before it
        self.is_taken = False
        self.output: Any = None  # of the model, in a watched pass with gradients


class Record(Generic[T]):
    """A module's last pass. Copies and pickles of it start empty.

    Passes with gradients are kept apart by mode, so validating between a training
    pass and its loss does no harm.
    """

    def __init__(self) -> None:
        self.latest: Pass[T] | None = None
        self._with_grad: dict[bool, Pass[T] | None] = {True: None, False: None}
        # Compiled code reads this alone, and so does not depend on the last pass.
        self.is_waiting = {True: False, False: False}
        self._running: Pass[T] | None = None
        self.setting: Any = None  # what a checkpoint needs to repeat the last pass

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def begin(self, training: bool, model: Module | None = None) -> Pass[T]:
        has_grad = torch.is_grad_enabled()
        new: Pass[T] = Pass(training, model, has_grad and self.is_waiting[training])
        self.latest = new
        if has_grad:
            self._with_grad[training], self.is_waiting[training] = new, True
        return new

    def enter(self, model: Module, training: bool) -> None:
        running = self._running  # Of nested models, the outer one makes the pass.
        if running is None or running.model is model:
            self._running = self.begin(training, model)

    def leave(self, model: Module, output: Any) -> None:
        running = self._running
        if running is not None and running.model is model:
            self._running = running.model = None
            running.output = output if running.has_grad else None

    def current(self, training: bool) -> Pass[T]:
        """The pass that a call of the module belongs to."""
        running = self._running
        return self.begin(training) if running is None else running

    def last(self, training: bool) -> Pass[T] | None:
        """The pass that a loss would take now."""
        if not torch.is_grad_enabled():
            return self.latest
        return self._with_grad[training] or self._with_grad[not training]

    def keep_only(self, taken: Pass[T] | None) -> None:
        self._with_grad = {True: None, False: None}
        self.is_waiting = dict.fromkeys((True, False), False)
        if taken is not None:
            self._with_grad[taken.training], taken.is_taken = taken, True


def take(records: Sequence[tuple[Record[T], bool]]) -> list[Pass[T] | None]:
    """The last pass of each (record, training mode), or ``None`` if it did not run.

    Until the next pass, a further loss gets the same.
    """
    passes = [record.last(training) for record, training in records]
    if not torch.is_grad_enabled():
        return passes
    if any(p is not None and not p.is_taken for p in passes):
        passes = [None if p is None or p.is_taken else p for p in passes]
    elif any(p is not None and p.displaced for p in passes):
        raise RuntimeError(
            "The model ran twice before its first loss, so this second loss may belong "
            "to either pass. Take each loss before the next pass, and run passes that "
            "get no loss under torch.no_grad()."
        )
    for (record, _), taken in zip(records, passes, strict=True):
        record.keep_only(taken)
    return passes


def _never_compiled_alone(hook: Callable[..., None]) -> Callable[..., None]:
    """torch.compile would compile its model's hooks as functions of their own, and
    soon reach its limit of versions. Inside a larger model it still traces them."""
    eager = torch.compiler.disable(hook)
    torch.compiler.substitute_in_graph(eager, skip_signature_check=True)(hook)
    return eager


@_never_compiled_alone
def _enter(records: list[tuple[Module, Record]], model: Module, args: Any) -> None:
    if not (is_recomputing() or is_exporting()):
        for module, record in records:
            record.enter(model, module.training)


@_never_compiled_alone
def _leave(
    records: list[tuple[Module, Record]], model: Module, args: Any, out: Any
) -> None:
    out = _detached(out)
    for _, record in records:
        record.leave(model, out)


class Watch:
    """The hooks that tell records where each pass of a model begins and ends."""

    def __init__(self, model: Module, records: Mapping[Module, Record]) -> None:
        pairs = list(records.items())
        self._handles = [
            model.register_forward_pre_hook(partial(_enter, pairs)),
            model.register_forward_hook(partial(_leave, pairs), always_call=True),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


def watch(model: Module, layers: Iterable[Any]) -> None:
    """Makes each call of ``model`` one pass of these layers, from now on."""
    unwatch(model)
    vars(model)[_WATCH] = Watch(model, {layer: layer.record for layer in layers})


def unwatch(model: Module) -> None:
    if _WATCH in vars(model):
        vars(model).pop(_WATCH).remove()
