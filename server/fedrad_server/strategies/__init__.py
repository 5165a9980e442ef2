"""The server's side of the strategies, as Flower `Strategy` classes."""

from fedrad_server.federation.round_context import RoundContext
from fedrad_server.strategies.fedavg import Central, FedAvg

__all__ = ["Central", "FedAvg", "RoundContext"]
