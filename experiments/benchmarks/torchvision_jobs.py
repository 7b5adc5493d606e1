"""What the peer's side of each model benchmark does: its input, its training step, its answers."""

from collections.abc import Callable, Mapping

import answering
import numpy as np
import torch
import torchvision


def images_of(case: Mapping[str, np.ndarray], device: str) -> list[torch.Tensor]:
    return list(torch.tensor(case["images"], device=device).permute(0, 3, 1, 2) / 255)


def training_step(
    model: torch.nn.Module, case: Mapping[str, np.ndarray], device: str, weight_decay: float
) -> Callable[[], float]:
    images = images_of(case, device)
    targets = [
        {
            "boxes": torch.tensor(boxes, device=device),
            "labels": 1 + torch.tensor(labels, device=device).long(),
        }
        for boxes, labels in zip(case["boxes"], case["labels"], strict=True)
    ]
    # At a rate of 0 a step does all its work, and the weights stay those of the other side.
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0, momentum=0.9, weight_decay=weight_decay)

    def train() -> float:
        optimizer.zero_grad()
        loss = torch.stack([*model.train()(images, targets).values()]).sum()
        loss.backward()
        optimizer.step()
        return loss.item()

    return train


def serve(jobs: Mapping[str, Callable]) -> None:
    answering.serve(f"torchvision {torchvision.__version__}", jobs)
