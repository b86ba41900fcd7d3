"""The state keys of the numbers and tensors in the user's objects."""

from collections.abc import Hashable, Sequence

import torch
from torch.optim import Optimizer

from trainexport.artifact.manifest import group_state, python_state, slot_state
from trainexport.artifact.objects import Route
from trainexport.objects.tree import Tree, dotted, is_optimizer

TensorKind = tuple[torch.dtype, tuple[int, ...]]


def optimizers_in(tree: Tree) -> list[Optimizer]:
    return [tree.values[route] for route in tree.first.values() if is_optimizer(tree.values[route])]


def parameter_groups(optimizers: Sequence[Optimizer]) -> list[tuple[Optimizer, dict]]:
    """Each group once, with the first optimizer that has it. A wrapper shares the groups of the one that it wraps."""
    found: dict[int, tuple[Optimizer, dict]] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            found.setdefault(id(group), (optimizer, group))
    return list(found.values())


class Keys:
    """Hands out keys, and keeps the dtype and shape of each in ``kinds``.

    An optimizer's scalars of one name, such as each parameter's "step", share a key until they prove to differ. So
    their arithmetic is done once, and a branch on them is one branch.
    """

    def __init__(self, tree: Tree) -> None:
        optimizers = optimizers_in(tree)
        groups = [tree.first.get(id(group)) for _, group in parameter_groups(optimizers)]
        self.rates = {(*route, "lr"): group_state(number, "lr") for number, route in enumerate(groups) if route}
        self._states = {
            tree.first[id(each.state)] for each in optimizers if id(getattr(each, "state", 0)) in tree.first
        }
        self.kinds: dict[str, TensorKind] = {}
        self._keys: dict[Hashable, str] = {}
        self._company: dict[Route, int] = {}  # scalars share a key only if they have the same number here

    def _slot(self, route: Route) -> tuple[Route, str, str] | None:
        """For what an optimizer keeps for a parameter: that optimizer's state, the slot's name and the parameter."""
        for length in range(1, len(route) - 1):
            if route[:length] in self._states and str(route[length]).startswith("@"):
                return route[:length], dotted(route[length + 1 :]).replace("/", "."), str(route[length])[1:]
        return None

    def key(self, route: Route, kind: TensorKind, *, is_number: bool, any_dtype: bool = False) -> str:
        """With ``any_dtype``, a key that differs only in that will do, as for a run in float64."""
        if route in self.rates and not kind[1]:
            self.kinds[self.rates[route]] = torch.float64, ()
            return self.rates[route]
        slot = self._slot(route)
        place = (*slot[:2], self._company.get(route, 0)) if slot and not kind[1] else route
        label = (place, kind, is_number)
        if label not in self._keys and any_dtype:
            others = ((place, (dtype, kind[1]), is_number) for dtype in (torch.float32, torch.bfloat16, torch.float16))
            label = next((each for each in others if each in self._keys), label)
        attempt = 1
        while label not in self._keys:
            mark = f"~{attempt}" if attempt > 1 else ""
            key = slot_state(slot[2], slot[1] + mark) if slot else python_state(dotted(route) + mark)
            if key not in self.kinds:
                self._keys[label], self.kinds[key] = key, kind
            attempt += 1
        return self._keys[label]

    def set_apart(self, routes: Sequence[Route]) -> None:
        """From now on these share a key only with each other."""
        self._company |= dict.fromkeys(routes, max(self._company.values(), default=0) + 1)

    def forget(self) -> None:
        self.kinds.clear()
        self._keys.clear()
