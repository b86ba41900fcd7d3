"""The ClientApp. Its SuperNode's config says where the artifact and this client's data are."""

import numpy as np
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from local import score, shuffled_batches, train_round
from records import from_record, to_record

import trainexport

app = ClientApp()


def load(context):
    trainer = trainexport.load(context.node_config["artifact"], backend="onnx", seed=None)
    with np.load(context.node_config["data"]) as data:
        return trainer, data["x"], data["y"]


@app.train()
def train(message, context):
    trainer, x, y = load(context)
    mu = message.content["config"].get("proximal-mu", 0.0)  # FedAvg sends none
    batches = shuffled_batches(x, y, context.run_config["epochs"])
    weights = train_round(trainer, from_record(message.content["arrays"]), mu, batches)
    reply = {"arrays": to_record(weights), "metrics": MetricRecord({"num-examples": len(x)})}
    return Message(RecordDict(reply), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    trainer, x, y = load(context)
    metrics = score(trainer, from_record(message.content["arrays"]), x, y)
    return Message(RecordDict({"metrics": MetricRecord({**metrics, "num-examples": len(x)})}), reply_to=message)
