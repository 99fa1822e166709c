"""Lightning, with one callback: `python examples/lightning_trainer.py`."""

import lightning
import torch

from otelprof.lightning import OtelprofCallback


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(64, 1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.layer(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = lightning.Trainer(
    callbacks=[OtelprofCallback()], max_epochs=1, logger=False, enable_checkpointing=False
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(320, 64), batch_size=32))
