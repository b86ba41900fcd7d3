"""Between a trainer's dict of NumPy arrays and Flower's ArrayRecord."""

from flwr.app import Array, ArrayRecord


def to_record(weights):
    return ArrayRecord({name: Array(value) for name, value in weights.items()})


def from_record(record):
    return {name: array.numpy() for name, array in record.items()}
