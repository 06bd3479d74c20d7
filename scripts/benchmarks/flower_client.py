"""A Flower client in the usual style: LeNet in PyTorch, trained for some epochs a round. It knows nothing of ours."""

from typing import Any

import numpy as np
import torch
from flwr.client import NumPyClient
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class FlowerClient(NumPyClient):
    def __init__(self, train: TensorDataset, test: TensorDataset) -> None:
        self.train_set, self.test_set = train, test
        features = nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)
        classifier = nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)
        self.net = nn.Sequential(*features, nn.Flatten(), *classifier)

    def get_parameters(self, config: dict[str, Any]) -> list[np.ndarray]:
        return [value.cpu().numpy() for value in self.net.state_dict().values()]

    def set_parameters(self, parameters: list[np.ndarray]) -> None:
        self.net.load_state_dict(dict(zip(self.net.state_dict(), map(torch.tensor, parameters), strict=True)))

    def fit(self, parameters: list[np.ndarray], config: dict[str, Any]) -> tuple[list[np.ndarray], int, dict[str, Any]]:
        self.set_parameters(parameters)
        optimizer = torch.optim.SGD(self.net.parameters(), lr=config["lr"], momentum=0.9)
        losses = []
        for _ in range(config["epochs"]):
            for images, labels in DataLoader(self.train_set, batch_size=32, shuffle=True):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(self.net(images), labels)
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        return self.get_parameters({}), len(self.train_set), {"train_loss": float(np.mean(losses))}

    def evaluate(self, parameters: list[np.ndarray], config: dict[str, Any]) -> tuple[float, int, dict[str, Any]]:
        self.set_parameters(parameters)
        images, labels = self.test_set.tensors
        with torch.no_grad():
            outputs = self.net(images)
        accuracy = (outputs.argmax(1) == labels).float().mean().item()
        return nn.functional.cross_entropy(outputs, labels).item(), len(labels), {"accuracy": accuracy}
