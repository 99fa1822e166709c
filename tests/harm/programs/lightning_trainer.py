"""Lightning validates in a window, with a forking loader and a checkpoint."""

import logging
import tempfile

import lightning
import torch

lightning.seed_everything(0, verbose=False)
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        print(self.global_step, self.net(batch).sum().item())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


loader = torch.utils.data.DataLoader(torch.randn(6, 4), 2, num_workers=1)
with tempfile.TemporaryDirectory() as folder:
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(default_root_dir=folder, max_epochs=3, accelerator="cpu", **quiet)
    trainer.fit(Model(), loader, loader)
