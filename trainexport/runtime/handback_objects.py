"""Training state, back in objects like those of the build: the numbers and tensors that they keep, and their form."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainexport.artifact.manifest import Manifest
from trainexport.artifact.objects import Binding, Container, Content, Forms, KeptNumber, KeptTensor, Route
from trainexport.backends.protocol import Array
from trainexport.errors import InputError, some
from trainexport.objects import placing
from trainexport.objects.placing import NOTHING, Placer
from trainexport.objects.tree import dotted


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers under all their names."""
    return dict((*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)))


class ObjectWriter:
    """Making one checks that the ``roots`` fit the forms, and changes nothing. Roots may be left out."""

    def __init__(
        self,
        manifest: Manifest,
        forms: Forms,
        read: Callable[[str], Array],
        roots: Mapping[str, object],
        module: nn.Module,
    ) -> None:
        self._state, self._read, self._weights = manifest.state, read, tensors_of(module)
        self._placer = Placer(roots, self._weights)
        number = int(read(forms.key)) if forms.key in manifest.state else 0
        if not 0 <= number < len(forms.forms):
            raise InputError(f"The state says that the objects have form {number}, which the artifact does not know.")
        self._bindings = [
            pair for pair in (*forms.common, *forms.forms[number]) if pair[0][0] in roots or manifest.kind == "loop"
        ]
        try:
            self._require_fit(forms.common)
        except (KeyError, TypeError, ValueError, SyntaxError) as error:
            raise InputError(f"These are not objects like those of the build ({error!r}).") from error

    def _is_kept(self, content: Content | None) -> bool:
        return isinstance(content, KeptNumber | KeptTensor) and content.key in self._state

    def _require_fit(self, common: tuple[Binding, ...]) -> None:
        made = {
            route for route, each in self._bindings if isinstance(each, Container) and each.kind in placing.BUILT_IN
        }
        made |= {route for route, content in self._bindings if isinstance(content, KeptTensor)}
        always, missing = {route for route, _ in common}, []
        for route, content in self._bindings:
            if self._is_kept(content):
                owner = route if route in always else route[:-1]
                while owner in made and owner not in always and self._placer.get(owner) is NOTHING:
                    owner = owner[:-1]
                if self._placer.get(owner) is NOTHING:
                    missing.append(dotted(owner))
        if missing:
            raise InputError(
                f"These objects lack {some(dict.fromkeys(missing), 3)}. Make them as you made them for the build. If "
                "the first step makes that, take one step with them first."
            )

    def _device(self, route: Route, now: object) -> torch.device:
        """An optimizer keeps a scalar on the CPU, and any other tensor where the weights are."""
        if isinstance(now, Tensor):
            return now.device
        return next((weight.device for weight in self._weights.values() if route[-1] != "step"), torch.device("cpu"))

    def _value(self, route: Route, content: Content, now: Any) -> object:
        if isinstance(content, Container) and content.kind in placing.BUILT_IN:
            return placing.empty(placing.BUILT_IN[content.kind], content.limit)
        if not isinstance(content, KeptNumber | KeptTensor) or not self._is_kept(content):
            return now
        value = torch.as_tensor(self._read(content.key))
        if isinstance(content, KeptNumber):
            return value.item()
        if content.in_place and isinstance(now, Tensor) and now.shape == value.shape:
            return now.copy_(value)
        return value.to(self._device(route, now))

    def write(self) -> None:
        with torch.no_grad():
            self._placer.arrange(self._bindings, self._value)
