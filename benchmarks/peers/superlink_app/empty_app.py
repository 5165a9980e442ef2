"""Flower's stock FedAvg, with sites that add a number to the weights."""

import time
from ast import literal_eval

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from monai.networks.nets import UNet

server = ServerApp()
client = ClientApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    config, ends = context.run_config, []
    channels, sites = literal_eval(config["channels"]), config["sites"]
    network = UNet(3, 1, 3, channels, strides=[2] * (len(channels) - 1), num_res_units=2)
    FedAvg(fraction_evaluate=0, min_train_nodes=sites, min_available_nodes=sites).start(
        grid,
        ArrayRecord(network.state_dict()),
        config["rounds"],
        evaluate_fn=lambda *_: ends.append(time.time()),
    )
    np.savetxt(config["times"], ends)


@client.train()
def train(message: Message, context: Context) -> Message:
    weights = message.content["arrays"].to_torch_state_dict()
    changed = ArrayRecord({name: tensor + 0.001 for name, tensor in weights.items()})
    content = RecordDict({"arrays": changed, "metrics": MetricRecord({"num-examples": 1})})
    return Message(content, reply_to=message)
