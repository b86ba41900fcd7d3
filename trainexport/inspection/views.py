"""The graphs that people ask for by name, whether or not an artifact stores them as such."""

from trainexport.artifact.manifest import method_entries
from trainexport.artifact.reader import Artifact
from trainexport.errors import InputError, suggest
from trainexport.ir import edit
from trainexport.ir.graph import Graph
from trainexport.passes import partition


def main_views(artifact: Artifact) -> tuple[str, ...]:
    """A method's graph goes by the name of its entry point."""
    manifest = artifact.manifest
    halves = () if manifest.kind == "loop" else ("forward", "backward", "joint", "update")
    whole = () if manifest.kind == "stage" else ("step",)
    return (*halves, *whole, *method_entries(manifest).values())


def view(artifact: Artifact, name: str) -> Graph:
    """One of ``main_views``, or any stored entry point."""
    names = list(dict.fromkeys((*main_views(artifact), *artifact.manifest.entry_points)))
    if name not in names and name not in artifact.manifest.unavailable:
        raise InputError(
            f"Expected the graph to be one of {', '.join(names)}, and found {name!r}.{suggest(name, names)}"
        )
    if artifact.manifest.kind == "stage":
        if name == "joint":
            return edit.compose(artifact.graph("forward"), artifact.graph("backward"), consumed=("saved",))
        return artifact.graph("flush" if name == "update" else name)
    if name in ("forward", "backward"):
        return partition.split(artifact.graph("gradients"))[name == "backward"]
    return artifact.graph("gradients" if name == "joint" else name)
