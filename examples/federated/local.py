"""What a client does with its own data. It needs neither Flower nor torch."""

import numpy as np


def shuffled_batches(x, y, epochs, size=32):
    generator = np.random.default_rng()
    for _ in range(epochs):
        for rows in np.array_split(generator.permutation(len(x)), max(1, len(x) // size)):
            yield x[rows], y[rows]


def train_round(trainer, weights, mu, batches):
    """Trains from the server's weights, which are also FedProx's anchor. Returns the weights to send back."""
    anchor = {name.replace("model.", "anchor.", 1): value for name, value in weights.items()}
    trainer.load_state_dict({**weights, **anchor, "mu": np.array(mu, np.float32)}, strict=False)
    trainer.reset_optimizer()
    for x, y in batches:
        trainer.step(x, y)
    return trainer.state_dict(trainable=True)


def score(trainer, weights, x, y):
    """The loss is from eval mode, so it has no proximal term."""
    trainer.load_state_dict(weights, strict=False)
    right = trainer.predict(x)["logits"].argmax(1) == y
    return {"loss": float(trainer.evaluate(x, y).loss), "accuracy": float(right.mean())}
