"""A job of transformers 4.28 or Lightning 1.9. argv: FRAMEWORK, and 'find_unused' or 'plain'"""

import os
import sys

import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)

    def forward(self, x, labels):
        features = self.trunk(x)
        return {'loss': (self.head(features) if labels.any() else features).square().mean()}


def with_transformers(net, samples, finds_unused):
    import transformers

    settings = transformers.TrainingArguments(
        'out',
        no_cuda=True,
        xpu_backend='gloo',
        per_device_train_batch_size=1,
        num_train_epochs=1,
        learning_rate=0.01,
        ddp_find_unused_parameters=finds_unused,
        save_strategy='no',
        report_to=[],
    )
    transformers.Trainer(net, settings, train_dataset=samples).train()


def with_lightning(net, samples, finds_unused):
    import pytorch_lightning as lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            return self.net(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    module.net = net
    strategy = lightning.strategies.DDPStrategy(find_unused_parameters=finds_unused)
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = lightning.Trainer(
        accelerator='cpu', devices=2, strategy=strategy, max_epochs=1, **quiet
    )
    trainer.fit(module, torch.utils.data.DataLoader(samples))


if __name__ == '__main__':
    model = Net()
    rows = [dict(x=torch.full((2,), at / 8), labels=torch.tensor(int(at != 3))) for at in range(8)]
    globals()[f'with_{sys.argv[1]}'](model, rows, sys.argv[2] == 'find_unused')
    if os.environ['RANK'] == '0':
        torch.save(model.state_dict(), 'result.pt')
