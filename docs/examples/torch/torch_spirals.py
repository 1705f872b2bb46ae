import numpy as np
import torch
from torch import nn


class Spirals:
    """Tells three spiral arms apart."""

    def __init__(self, width, learning_rate):
        self.width, self.learning_rate = width, learning_rate

    def init(self, seed):
        width = self.width
        model = nn.Sequential(
            nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 3)
        )
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), self.learning_rate)}

    def batch(self, rows):
        # Your own loader goes here. It reads only this host's rows, and the same ones whatever the slice.
        arm, radius = np.array([(rng.integers(3), rng.random()) for rng in rows.rngs()]).T
        angle = 2 * np.pi * arm / 3 + 2 * radius
        points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
        return {"points": points.astype(np.float32), "arm": arm.astype(np.int64)}

    def step(self, state, batch):
        loss = self.evaluate(state, batch)["loss"]
        state["optimizer"].zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(state["model"].parameters(), 1.0)
        state["optimizer"].step()
        return state, {"loss": loss}

    def evaluate(self, state, batch):
        return {"loss": nn.functional.cross_entropy(state["model"](batch["points"]), batch["arm"])}

    def export(self, state, folder):
        torch.save(state["model"].state_dict(), folder / "spirals.pt")
