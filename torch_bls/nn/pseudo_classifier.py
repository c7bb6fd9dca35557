"""The default pseudo classifier, and how a layer calls any pseudo classifier."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList
from torch.nn.parameter import Parameter, UninitializedParameter, is_lazy
from torch_geometric.nn import GINConv, GINEConv, MessagePassing

from ..ops.dense import widening_linear
from ..ops.dtypes import widen


class PseudoClassifier(Module):
    """The default pseudo classifier :math:`G` of Eq. 4, which is one linear map.

    Its weights start at zero, so building it draws no random number, and its first
    gradient step already points in a useful direction.

    The sources of a bipartite graph have weights of their own. If both sides have the
    same width, these are added to the targets' weights, so that a layer trained on
    ``x`` also works on ``(x, x[:batch_size])``. Both sets of weights are stored in one
    parameter, so no parameter is ever left without a gradient.

    Args:
        in_channels: The input width, or the ``(source, target)`` widths. With ``-1``
            they are taken from the first input.
        num_classes: The number of classes. Two classes get one logit, and more get one
            logit each.

    Example:
        >>> from torch_geometric.nn import SAGEConv
        >>> from torch_bls import BLSConv
        >>> from torch_bls.nn import PseudoClassifier
        >>> conv = BLSConv(SAGEConv(8, 16), classifier=PseudoClassifier(8, 3))
        >>> conv.classifier
        PseudoClassifier(8, num_classes=3)
    """

    def __init__(
        self, in_channels: int | tuple[int, int], num_classes: int = 2
    ) -> None:
        super().__init__()
        if num_classes < 2:
            raise ValueError(f"'num_classes' must be at least 2 (got {num_classes})")
        widths = (in_channels,) * 2 if isinstance(in_channels, int) else in_channels
        self.in_channels, self.num_classes = in_channels, num_classes
        self.bias = Parameter(torch.zeros(2, 1 if num_classes == 2 else num_classes))
        self.weight: Tensor = UninitializedParameter()
        if min(widths) > 0:
            self.weight = Parameter(torch.zeros(self.bias.size(1), sum(widths)))

    def reset_parameters(self) -> None:
        """Sets all weights to zero.

        Example:
            >>> import torch
            >>> from torch_bls.nn import PseudoClassifier
            >>> classifier = PseudoClassifier(8)
            >>> classifier.reset_parameters()
            >>> classifier(torch.randn(2, 8)).tolist()
            [[0.0], [0.0]]
        """
        for parameter in self.parameters():
            if not is_lazy(parameter):
                torch.nn.init.zeros_(parameter)

    def forward(
        self, x: Tensor | tuple[Tensor, Tensor]
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Computes the logits of the pseudo labels, in float32 or float64.

        Args:
            x: The ``[N, F]`` node features, or a ``(source, target)`` pair of them.

        Returns:
            The logits, which are ``[N, 1]`` for two classes and ``[N, C]`` for more.
            For a pair of inputs it returns a pair.

        Example:
            >>> import torch
            >>> from torch_bls.nn import PseudoClassifier
            >>> PseudoClassifier(8)(torch.randn(5, 8)).shape
            torch.Size([5, 1])
        """
        source, target = (x, x) if isinstance(x, Tensor) else x
        widths = [target.size(1), source.size(1)]
        if isinstance(self.weight, UninitializedParameter):
            self._materialize(sum(widths))
        if self.weight.size(1) != sum(widths):
            raise ValueError(
                f"The pseudo classifier was built for in_channels={self.in_channels} "
                f"but got {widths[1]} source and {widths[0]} target features. Pass "
                "BLSConv a `classifier=PseudoClassifier(...)` of that width."
            )
        # Probabilities in half precision would tie by the thousand.
        weights, biases = widen(self.weight), widen(self.bias)
        weight, bias = weights[:, : widths[0]], biases[0]
        logits = widening_linear(target, weight, bias)
        if isinstance(x, Tensor):
            return logits
        own_weight, own_bias = weights[:, widths[0] :], biases[1]
        if widths[0] == widths[1]:
            own_weight, own_bias = own_weight + weight, own_bias + bias
        return widening_linear(source, own_weight, own_bias), logits

    def _materialize(self, width: int) -> None:
        assert isinstance(self.weight, UninitializedParameter)
        with torch.inference_mode(False):
            shape = self.bias.size(1), width
            self.weight.materialize(shape, self.bias.device, self.bias.dtype)
            torch.nn.init.zeros_(self.weight)

    def _save_to_state_dict(
        self, destination: Any, prefix: str, keep_vars: bool
    ) -> None:
        for name, parameter in self.named_parameters():
            as_is = keep_vars or is_lazy(parameter)
            destination[prefix + name] = parameter if as_is else parameter.detach()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        weight = state_dict.get(prefix + "weight")
        if weight is not None and is_lazy(weight):  # It had never seen an input.
            self.reset_parameters()
            return
        if weight is not None and is_lazy(self.weight):
            self._materialize(weight.size(1))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, num_classes={self.num_classes}"


def as_logits(out: Tensor) -> Tensor:
    """A classifier's output as ``[N, 1]`` or ``[N, C]``, in float32 at the least."""
    if out.dim() not in (1, 2):
        raise ValueError(f"Logits must be [N] or [N, C] (got {list(out.shape)})")
    return widen(out[:, None] if out.dim() == 1 else out)


def make_classifier(
    conv: MessagePassing, classifier: Module | tuple[Module, Module] | None
) -> Module:
    if classifier is not None:
        return classifier if isinstance(classifier, Module) else ModuleList(classifier)
    default = PseudoClassifier(_input_width(conv)).train(conv.training)
    like = next(conv.parameters(), None)
    return default if like is None else default.to(like.device, like.dtype)


def _input_width(conv: MessagePassing) -> Any:
    """The conv's input width where it can be known, so that nothing is lazy."""
    layer = conv
    if isinstance(conv, (GINConv, GINEConv)):
        layer = conv.nn[0] if isinstance(conv.nn, torch.nn.Sequential) else conv.nn
    for name in ("in_channels", "in_features", "channels"):
        if isinstance(width := getattr(layer, name, None), (int, tuple, list)):
            return width
    return -1


def classify(
    classifier: Module, h: Tensor | tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor | None]:
    """The logits of the targets, and those of the sources if they are others.

    ``h``, ``classifier`` or both may be a ``(source, target)`` pair.
    """
    is_pair = isinstance(classifier, ModuleList)
    if isinstance(h, Tensor):
        if not is_pair:
            return as_logits(classifier(h)), None
        h = h, h
    if isinstance(classifier, PseudoClassifier):
        source, target = classifier(h)
        return target, source
    sides: Any = classifier if is_pair else [classifier] * 2
    source, target = (as_logits(g(rows)) for g, rows in zip(sides, h, strict=True))
    return target, source
