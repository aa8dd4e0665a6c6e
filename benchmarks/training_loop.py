"""A whole training loop with a small model: DataLoader alone, against SafeDataLoader with the guard on."""

import torch
from torch import nn

from loader_speed import loader_for, ratio, row
from safeloader import guard
from workloads import WORKLOADS

ROUNDS = 5


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


MODELS = {
    "TensorDataset": lambda: nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 10)),
    "Token tensors": lambda: nn.Sequential(nn.Embedding(30_000, 8), Mean(), nn.Linear(8, 10)),
    ".npy files": lambda: nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)),
}


class Training:
    def __init__(self, loader, model, guarded):
        self.loader, self.model = loader, model
        self.optimizer = torch.optim.Adam(model.parameters())
        self.handle = guard(model) if guarded else None

    def __iter__(self):
        for x, y in self.loader:
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(x), y).backward()
            self.optimizer.step()
            yield ()


def main():
    torch.set_num_threads(1)  # on 2 cores, a pool of threads and the workers would only fight
    print("| Training on | No workers | 2 workers |\n|---|---|---|")
    for name, model in MODELS.items():
        workload = next(each for each in WORKLOADS if each.name.startswith(name))
        dataset, cells = workload.make(), []
        for workers in (0, 2):
            runs = [
                Training(loader_for(kind, workload, dataset, workers), model(), kind == "safe")
                for kind in ("stock", "safe")
            ]
            cells.append(f"{ratio(runs, ROUNDS)[1][0]:.2f}×")
        row(workload.name, *cells)


if __name__ == "__main__":
    main()
