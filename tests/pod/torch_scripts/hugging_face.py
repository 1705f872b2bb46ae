"""One step with accelerate and one with Trainer. As is usual for them, it names neither torch_xla nor a launcher."""

import os

import torch
from accelerate import Accelerator

ROWS = [{"x": torch.tensor(float(row))} for row in range(16)]


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return {"loss": (self.weight * x).mean()}


def say(name, accelerator, model):
    """Not through `sys.stdout`, which a library in another thread may have replaced."""
    os.write(1, f"{name} {accelerator.process_index} of {accelerator.num_processes}: {model.weight.item()}\n".encode())


def with_accelerate():
    accelerator = Accelerator()
    model, loader = accelerator.prepare(Scale(), torch.utils.data.DataLoader(ROWS, batch_size=2))
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), lr=1))
    accelerator.backward(model(**next(iter(loader)))["loss"])
    optimizer.step()
    say("accelerate", accelerator, model)


def with_trainer():
    from transformers import Trainer, TrainingArguments

    settings = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(
        max_steps=1, per_device_train_batch_size=2, train_sampling_strategy="sequential", **settings
    )
    trainer = Trainer(Scale(), arguments, train_dataset=ROWS)
    trainer.train()
    say("trainer", trainer.accelerator, trainer.model)


if __name__ == "__main__":
    with_accelerate()
    with_trainer()
