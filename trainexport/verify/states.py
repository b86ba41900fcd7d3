"""States to compare from. The user's own can hide an error: behind a layer of zeros, or under a rate of zero."""

import math
from collections.abc import Iterator

import numpy as np

from trainexport.artifact.manifest import ACCUMULATED, group_state
from trainexport.verify.norms import computable, norm, overall_norm
from trainexport.verify.sides import StateArrays, Subject, Values
from trainexport.verify.tolerances import TOLERANCES

_PERTURBATION = 0.05
_NEARLY_ZERO = 1e-4  # a layer scale may start this small, and hides what is behind it as a zero does
_HIGH_RATE = 64.0  # makes even a small gradient move its weight by far more than the weight's last bits


def random_signs(like: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return np.asarray(generator.integers(2, size=like.shape, dtype=np.int8) * np.float32(2) - 1)


def perturbed_weights(subject: Subject) -> Iterator[StateArrays]:
    """Trained weights with no zeros among them, and then gentler choices for a model that fails on those."""
    for keeps_signs in (False, True):
        generator, weights = np.random.default_rng(0), {}
        for key in subject.trained:
            weight = computable(subject.state[key])
            change = (generator.random(weight.shape, np.float32) * 2 - 1) * _PERTURBATION
            woken = np.abs(change) if keeps_signs else change
            moved = np.where(np.abs(weight) <= _NEARLY_ZERO, woken, weight * (1 + change))
            weights[key] = np.asarray(moved, subject.state[key].dtype)
        yield weights
    yield {key: subject.state[key] for key in subject.trained}


def nudged(subject: Subject, state: StateArrays, attempt: int) -> StateArrays:
    """The state with its weights moved a little, which undoes a tie that rounding decides.

    The move is a function of the weight's value that is zero at round numbers. So it keeps every exact tie, such as
    a ReLU's input of 0, where a side that chooses otherwise is wrong.
    """
    weights = {}
    for key in subject.trained:
        weight = computable(state[key])
        phase = np.nan_to_num(np.abs(weight), posinf=0.0).astype(np.float64) * (1000 * (6 + attempt))
        change = TOLERANCES.nudge * np.sin(2 * math.pi * (phase % 1))
        weights[key] = np.asarray(weight * (1 + change), state[key].dtype)
    return state | weights


def exposed(subject: Subject, state: StateArrays) -> StateArrays:
    """The state in which the next batch is sure to make an update, and a large one."""
    found = state | {group_state(group, "lr"): np.array(_HIGH_RATE) for group in range(subject.groups)}
    if subject.accumulate > 1:
        found[ACCUMULATED] = np.array(subject.accumulate - 1, np.int64)
    return found


def even_gradients(results: Values) -> Values:
    """Random gradients as large as these, with no element near zero.

    Adam's first step is the gradient's sign, which tells little and turns on rounding. After a step on these, its
    update is a smooth function of the next gradient.
    """
    generator, floor = np.random.default_rng(1), TOLERANCES.gradient_floor * overall_norm(results)
    found = {}
    for port, gradient in results.items():
        if port[0] == "gradient":
            size = (norm(gradient) + floor) / math.sqrt(max(gradient.size, 1))
            found[port] = np.asarray(random_signs(gradient, generator) * size, gradient.dtype)
    return found
