"""Looks inside an artifact through the public API. Usage: inspect_artifact.py ARTIFACT"""

import sys

import trainexport

summary = trainexport.inspect(sys.argv[1])
trained = sum(weight["size"] for weight in summary["parameters"] if weight["trained"])
print(f"It trains {trained:,} parameters, and was checked against the {summary['verification']['against']}.")
print(f"A step at {summary['dims']} needs about {summary['memory']['peak'] / 1e6:.1f} MB.")
for layer, cost in sorted(summary["layers"].items(), key=lambda item: -item[1]["flops"])[:3]:
    print(f"  {layer!r} takes {cost['flops']:,} FLOPs")

backward = trainexport.graphs(sys.argv[1])["backward"]
print(f"The backward graph has {len(backward.graph.nodes)} nodes, and gives:")
for (_, key), node in zip(backward.meta["outputs"], backward.graph.output_node().args[0], strict=True):
    print(f"  {node.name}, of shape {list(node.meta['shape'])}, for {key!r}")
