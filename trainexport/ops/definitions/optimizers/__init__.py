"""The optimizers. For each row ``trainexport.NAME`` of the operator table that has the trait ``optimizer``, the module
NAME has a ``DESCRIPTION``. docs/contributing/optimizer.md says how to add one.
"""

import importlib

from torch import optim

from trainexport.ops import rows
from trainexport.ops.definitions.optimizers.description import OptimizerDescription

OPTIMIZERS: dict[str, OptimizerDescription] = {
    row.op: importlib.import_module(f"{__name__}.{row.name}").DESCRIPTION
    for row in rows("trainexport")
    if row.optimizer
}
# By the name of a class in torch.optim, which is what a manifest records.
BY_CLASS_NAME = {name: description for description in OPTIMIZERS.values() for name in description.classes}
STOCK_CLASSES: dict[str, type[optim.Optimizer]] = {n: getattr(optim, n) for n in BY_CLASS_NAME if hasattr(optim, n)}


def stock_class(optimizer: object) -> type[optim.Optimizer] | None:
    """The described class that is nearest to an optimizer's own. An AdamW is also an Adam, and counts as an AdamW."""
    return next((each for each in type(optimizer).__mro__ if each in STOCK_CLASSES.values()), None)
