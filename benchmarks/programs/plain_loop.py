"""A loop with a loader and a progress bar: a convolutional network tells a noisy wave's pitch."""

import torch
from harness import Run
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import tremula

BATCH, EPOCHS = 32, 2


def train_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader) -> float:
    model.train()
    right = 0
    bar = tqdm(loader)
    for waves, pitches in bar:
        optimizer.zero_grad()
        scores = model(waves)
        loss = nn.functional.cross_entropy(scores, pitches)
        loss.backward()
        optimizer.step()
        right += (scores.argmax(-1) == pitches).sum().item()
        bar.set_postfix(loss=loss.item(), refresh=False)
    return right / (BATCH * len(loader))


def main() -> None:
    run = Run(steps=5000)
    pitches = torch.randint(8, (BATCH * run.steps // EPOCHS,))
    phases = (pitches[:, None] + 1) * torch.linspace(0, 6, 64) + 6 * torch.rand(len(pitches), 1)
    waves = (phases.sin() + torch.randn_like(phases)).unsqueeze(1)
    loader = DataLoader(TensorDataset(waves, pitches), BATCH, shuffle=True)
    model = nn.Sequential(
        *(nn.Conv1d(1, 16, 7, 2, bias=False), nn.BatchNorm1d(16), nn.GELU()),
        *(nn.Conv1d(16, 32, 5, 2, bias=False), nn.BatchNorm1d(32), nn.GELU()),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(32 * 13, 8)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    epoch = train_epoch
    if run.uses_recipe:
        epoch = tremula.compile(train_epoch)
    with run.training(model.parameters()):
        for index in range(EPOCHS):
            print(f"epoch {index}: accuracy {epoch(model, optimizer, loader):.1%}")


if __name__ == "__main__":
    main()
