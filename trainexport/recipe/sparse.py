"""Which optimizers do with an embedding's dense gradient what they do with its sparse one."""

from torch import optim

from trainexport.capture.failures import SPARSE_GRADIENTS
from trainexport.capture.optimizer_steps import is_stock
from trainexport.errors import BuildError
from trainexport.recipe.plan import UpdatePlan


class NeedsSparseGradient(BuildError):
    """Eager would refuse a sparse gradient, or would leave the rows that a batch does not use as they are."""


def require_same_when_dense(plan: UpdatePlan | None, key: str) -> None:
    """Refuse the optimizer of a parameter whose gradient is sparse in eager, unless that makes no difference."""
    for group in (group for group in (plan.groups if plan else ()) if key in group.parameters):
        optimizer = group.optimizer
        options = optimizer.param_groups[group.position]
        unlike = " with weight decay" if options.get("weight_decay") else ""
        if options.get("eps") == 0:  # Adagrad would divide 0 by 0 in the rows that no batch has used
            unlike = " with eps=0"
        if unlike or not is_stock(optimizer) or not isinstance(optimizer, optim.SGD | optim.Adagrad):
            name = type(optimizer).__name__ + unlike
            raise NeedsSparseGradient(f"{key!r} has a sparse gradient, and is trained by {name}. {SPARSE_GRADIENTS}")
