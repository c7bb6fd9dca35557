"""What a module remembers of its last forward pass, for a loss taken later."""

from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class LastPass(Generic[T]):
    """The records of a module's calls in the last forward pass.

    Passes are kept apart by mode, so validating between a training pass and its
    loss does no harm. Copies and pickles start empty. Under ``torch.compile`` a
    pass only writes here: a read would recompile whenever the state differed.
    """

    def __init__(self) -> None:
        self._with_grad: dict[bool, list[T]] = {False: [], True: []}  # by `training`
        self._latest: list[T] = []
        self._taken: list[T] = []
        self._mark = object()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def record(self, item: T, training: bool, same_pass: bool = False) -> None:
        self._latest = [*self._latest, item] if same_pass else [item]
        if torch.is_grad_enabled():
            self._with_grad[training] = self._latest

    def continues(self, x: Tensor, training: bool) -> bool:
        """Whether a call on ``x`` belongs to the pass of the call before it.

        A module cannot see where its model's pass begins. Eagerly the sign is
        that ``x`` was computed from the last output; compiled, the same trace.
        """
        if torch.compiler.is_compiling():
            return _seen_in_this_trace(id(self))
        return bool(self._with_grad[training]) and _descends_from(x, self._mark)

    def mark(self, out: Tensor) -> None:
        if not torch.compiler.is_compiling() and out.grad_fn is not None:
            self._mark = object()
            out.grad_fn.metadata[self._mark] = True  # type: ignore[index]

    def is_waiting(self) -> bool:
        """Whether there is a pass that no loss has taken."""
        return any(self._with_grad.values())

    def take(self, training: bool, again: bool = False) -> list[T]:
        """The last pass for a loss. It is handed out once, or ``again`` on request."""
        if not torch.is_grad_enabled():
            return self._latest
        if not again:
            self._taken = self._with_grad[training] or self._with_grad[not training]
            self._with_grad = {False: [], True: []}
        return self._taken


def _descends_from(x: Tensor, mark: object) -> bool:
    todo, seen = [x.grad_fn], set()
    while todo:
        node = todo.pop()
        if node is not None and node not in seen:
            if mark in node.metadata:  # type: ignore[operator]
                return True
            seen.add(node)
            todo += [parent for parent, _ in node.next_functions]
    return False


_last_trace: dict[int, Any] = {}


@torch.compiler.assume_constant_result
def _seen_in_this_trace(key: int) -> bool:
    trace = torch._guards.CompileContext.current_trace_id()
    seen = (
        trace is not None
        and _last_trace.get(key) is not None
        and _last_trace[key] == trace
    )
    _last_trace[key] = trace
    return seen
