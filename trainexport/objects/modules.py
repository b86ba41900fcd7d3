"""The modules among the user's objects, as one module."""

from collections.abc import Mapping

from torch import Tensor, nn

from trainexport._torch import modules
from trainexport.objects.tree import Tree, dotted, is_optimizer


def gathered(state: Mapping[str, object]) -> nn.Module:
    """A module whose children are all the outermost ones in ``state``, each under its route, as in "agent.online".

    Its own parameters are those that stand outside any module, and any other tensors that an optimizer trains.
    """
    tree, whole = Tree.of(state, {}), nn.Module()
    for route, value in tree.values.items():
        if isinstance(value, nn.Module) and not isinstance(tree.values.get(route[:-1]), nn.Module):
            is_known = any(value is inner for inner in whole.modules())
            if len(route) == 1 or not is_known:
                getattr(whole, modules.CHILDREN)[dotted(route)] = value
    optimizers = filter(is_optimizer, tree.values.values())
    trained = {id(tensor) for each in optimizers for group in each.param_groups for tensor in group["params"]}
    in_modules = {id(tensor) for tensor in (*whole.parameters(), *whole.buffers())}
    for identity, route in tree.first.items():
        value = tree.values[route]
        if identity not in in_modules and (isinstance(value, nn.Parameter) or identity in trained):
            assert isinstance(value, Tensor)
            getattr(whole, modules.PARAMETERS)[dotted(route)] = value
    return whole
