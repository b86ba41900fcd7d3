"""JSON Schemas, generated from the classes that the code reads and writes.

``python -m trainexport.cli.schemas FOLDER`` writes them.
"""

import json
import sys
from pathlib import Path

import msgspec

from trainexport.artifact.checkpoint import Header
from trainexport.artifact.manifest import Manifest
from trainexport.cli.recipe_file import RecipeFile
from trainexport.inspection.summary import Summary
from trainexport.ir.graph import Graph

DOCUMENTS: dict[str, type] = {
    "manifest": Manifest,
    "graph": Graph,
    "checkpoint": Header,
    "recipe": RecipeFile,
    "inspect": Summary,
}


def render(kind: type) -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(kind)}
    return json.dumps(schema, indent=1) + "\n"


if __name__ == "__main__":
    for name, kind in DOCUMENTS.items():
        Path(sys.argv[1], f"{name}.schema.json").write_text(render(kind))
