"""The site halves of the strategies: hooks on the one training loop."""

from fedrad_client.training.strategies.fedavg import FedAvg, FedProx, Local, TrainingStep

__all__ = ["FedAvg", "FedProx", "Local", "TrainingStep"]
