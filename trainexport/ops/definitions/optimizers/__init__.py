"""The optimizers. The operator ``trainexport.NAME`` is described by ``DESCRIPTION`` in the module NAME."""

import importlib

from torch import optim

from trainexport.ops.definitions.optimizers.description import OptimizerDescription

# OLD: remove when the operator table has the optimizers' rows
_NAMES = ("sgd", "adam", "adagrad", "adadelta", "adamax", "nadam", "radam", "rmsprop", "adafactor", "muon")

OPTIMIZERS: dict[str, OptimizerDescription] = {
    f"trainexport.{name}": importlib.import_module(f"{__name__}.{name}").DESCRIPTION for name in _NAMES
}
# By the name of a class in torch.optim, which is what a manifest records.
BY_CLASS_NAME = {name: description for description in OPTIMIZERS.values() for name in description.classes}
STOCK_CLASSES: dict[str, type[optim.Optimizer]] = {n: getattr(optim, n) for n in BY_CLASS_NAME if hasattr(optim, n)}

# OLD: remove when ops/definitions/__init__.py uses OPTIMIZERS
globals().update({each.update.__name__: each.update for each in OPTIMIZERS.values()})


def stock_class(optimizer: object) -> type[optim.Optimizer] | None:
    """The described class that is nearest to an optimizer's own. An AdamW is also an Adam, and counts as an AdamW."""
    return next((each for each in type(optimizer).__mro__ if each in STOCK_CLASSES.values()), None)
