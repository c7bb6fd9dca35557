"""The reweighter under Lightning."""

from typing import Any

from .reweighter import MetaReweighter

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'This needs Lightning: in a clone of torch_bls, run pip install ".[lightning]"'
    ) from error


class ReweighterCallback(Callback):
    """Keeps a reweighter's state in Lightning's checkpoints, and logs its diagnostics.

    Your ``training_step`` still calls the reweighter itself.

    Args:
        reweighter: The reweighter that ``training_step`` calls.
        prefix: The text that goes before each name from
            :meth:`MetaReweighter.diagnostics`. If you have several reweighters, each
            callback needs a prefix of its own.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from torch_bls import BLSNet, MetaReweighter
        >>> from torch_bls.meta.lightning import ReweighterCallback
        >>> callback = ReweighterCallback(MetaReweighter(BLSNet(8)))
        >>> trainer = Trainer(callbacks=[callback], accelerator="cpu", logger=False)
        >>> callback in trainer.callbacks
        True
    """

    def __init__(self, reweighter: MetaReweighter, prefix: str = "bls/") -> None:
        if not isinstance(reweighter, MetaReweighter):
            raise TypeError(
                f"Expected a MetaReweighter (got {type(reweighter).__name__})"
            )
        self.reweighter, self.prefix = reweighter, prefix

    @property
    def state_key(self) -> str:
        return self._generate_state_key(prefix=self.prefix)

    def state_dict(self) -> dict[str, Any]:
        return self.reweighter.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.reweighter.load_state_dict(state_dict)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        for name, value in self.reweighter.diagnostics().items():
            pl_module.log(self.prefix + name, value, on_step=True, on_epoch=False)
