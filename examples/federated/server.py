"""The ServerApp: Flower's own FedAvg or FedProx, and a test on the held-out digits after each round."""

from pathlib import Path

import numpy as np
from flwr.app import MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg, FedProx
from local import score
from records import from_record, to_record
from safetensors.numpy import save_file

import trainexport

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    folder = Path(config["folder"])
    trainer = trainexport.load(folder / "artifact", backend="onnx")
    held_out = dict(np.load(folder / "test.npz"))

    def test(_round, record):
        return MetricRecord(score(trainer, from_record(record), held_out["x"], held_out["y"]))

    everyone = {"min_available_nodes": 3, "min_train_nodes": 3, "min_evaluate_nodes": 3}
    strategy = FedProx(proximal_mu=config["mu"], **everyone) if config["mu"] else FedAvg(**everyone)
    first = to_record(trainer.state_dict(trainable=True))
    result = strategy.start(grid, first, num_rounds=config["rounds"], evaluate_fn=test)
    if not result.arrays:
        raise RuntimeError("No client sent any weights.")
    print(f"Held-out accuracy: {result.evaluate_metrics_serverapp[config['rounds']]['accuracy']:.1%}")
    save_file(from_record(result.arrays), folder / "trained.safetensors")
