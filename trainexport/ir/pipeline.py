"""The runner of passes, which holds each of them to one contract.

A pass is a plain function from a graph to a graph, whose docstring says what it needs and what it ensures. Its result
is well formed, and has the same inputs and outputs, by role, key and type. It may only drop state that nothing reads.
"""

import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trainexport.errors import Error, first_line
from trainexport.ir import printing
from trainexport.ir.graph import Graph
from trainexport.ir.verifier import check_rewrite

Pass = Callable[..., Graph]

VERIFY = False  # whether the contract is checked after each pass. The tests switch it on
_log = logging.getLogger("trainexport.passes")


class PassError(RuntimeError):
    """A pass failed, or broke its contract. Unlike a ``trainexport.Error``, it is not raised on purpose."""


@dataclass(frozen=True)
class Pipeline:
    """A list of passes, with the name that errors and logs give it."""

    name: str
    passes: Sequence[Pass]

    def run(self, graph: Graph, **target: object) -> Graph:
        """The graph after all the passes. Each gets the items of ``target``, such as ``device``, that it names."""
        _log_graph(f"{self.name}: at the start", graph)
        for each in self.passes:
            name = each.func.__name__ if isinstance(each, functools.partial) else each.__name__
            parameters = inspect.signature(each).parameters
            try:
                result = each(graph, **{key: value for key, value in target.items() if key in parameters})
                _log_graph(f"{self.name}: after {name}", result, before=graph)
                if VERIFY:
                    check_rewrite(graph, result)
            except Error:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {first_line(error)}"
                raise PassError(f"The pass {name} of the {self.name} pipeline failed ({cause}).") from error
            graph = result
        return graph


def _log_graph(heading: str, graph: Graph, before: Graph | None = None) -> None:
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("%s%s", heading, " (unchanged)" if graph == before else "\n" + printing.listing("graph", graph))
