// The tensors that live between calls. None is ever written to: a change puts another tensor under its key.

import type { Artifact } from "./artifact.js";
import { readCheckpoint, writeCheckpoint } from "./checkpoint.js";
import { InputError, some } from "./errors.js";
import type { Packed, State as StateInfo } from "./manifest.js";
import { unpack } from "./packed.js";
import { accept, copyOf, sameValues, shapeText, type Tensor, type TensorLike, zeros } from "./tensor.js";
import type { Notes } from "./types.js";

export class State {
  private readonly tensors = new Map<string, Tensor>();
  /** Each tensor of the model's state dict, by key. */
  private readonly weights: Map<string, StateInfo | Packed>;

  constructor(private readonly artifact: Artifact) {
    const { state, packed } = artifact.manifest;
    const all: [string, StateInfo | Packed][] = [...state, ...packed];
    this.weights = new Map(all.filter(([, weight]) => weight.keys.length));
    this.restart(() => true);
  }

  /** Put the chosen state back to its first values. */
  restart(isChosen: (info: StateInfo) => boolean): void {
    const chosen = [...this.artifact.manifest.state].filter(([, info]) => isChosen(info));
    this.setAll(chosen.map(([key, info]) => [key, this.artifact.weights.get(key) ?? zeros(info)]));
  }

  /** The manifest's reader has checked each key that a model or a trainer asks for. */
  get(key: string): Tensor {
    return this.tensors.get(key) as Tensor;
  }

  setAll(tensors: Iterable<readonly [string, Tensor]>): void {
    for (const [key, tensor] of tensors) this.tensors.set(key, tensor);
  }

  private values(key: string): Tensor {
    const packed = this.artifact.manifest.packed.get(key);
    return packed ? unpack(key, packed, this.artifact.weights) : copyOf(this.get(key));
  }

  stateDict(trainable: boolean): Record<string, Tensor> {
    const chosen = [...this.weights].filter(([, weight]) => !trainable || ("written" in weight && weight.written));
    return Object.fromEntries(
      chosen.flatMap(([key, { keys }]) => {
        const copy = this.values(key);
        return keys.map((name) => [name, copy]);
      }),
    );
  }

  /** A copy of a caller's state dict, by key. */
  acceptWeights(given: Map<string, TensorLike>, strict: boolean): Map<string, Tensor> {
    const names = [...this.weights].flatMap(([key, weight]) => weight.keys.map((name) => ({ name, key, weight })));
    const known = new Set(names.map(({ name }) => name));
    const unknown = [...given.keys()].filter((name) => !known.has(name));
    if (unknown.length) throw new InputError(`The model has no ${some(unknown)}.`);

    const accepted = new Map<string, Tensor>();
    for (const { name, key, weight } of names.filter(({ name }) => given.has(name))) {
      const tensor = accept(name, given.get(name) as TensorLike, weight.type);
      const [expected, found] = [shapeText(weight.dims), shapeText(tensor.dims)];
      if (found !== expected) throw new InputError(`Expected '${name}' to have shape ${expected}, and found ${found}.`);
      const earlier = accepted.get(key);
      if (earlier && !sameValues(earlier, tensor)) {
        throw new InputError(`${some(weight.keys)} are one tied tensor, but were given different values.`);
      }
      accepted.set(key, tensor);
    }
    const missing = names.filter(({ key }) => !accepted.has(key)).map(({ name }) => name);
    if (strict && missing.length) {
      throw new InputError(`The state dict lacks ${some(missing)}. To load only a part, set strict to false.`);
    }
    return accepted;
  }

  loadWeights(accepted: Map<string, Tensor>): void {
    const { state, packed } = this.artifact.manifest;
    const changed = [...accepted].filter(
      ([key, tensor]) => state.get(key)?.changes || !sameValues(this.values(key), tensor),
    );
    const refused = changed.map(([key]) => key).filter((key) => packed.has(key));
    if (refused.length) {
      throw new InputError(
        `The artifact stores ${some(refused)} in fewer bits, and cannot take other values there. Leave the frozen ` +
          "weights out and set strict to false, or build again from a model that has the new ones.",
      );
    }
    this.setAll(changed);
  }

  /** It has what training changes, and the frozen weights that are no longer the artifact's. */
  toCheckpoint(notes: Notes): Uint8Array<ArrayBuffer> {
    const { manifest, weights } = this.artifact;
    const isKept = (key: string, info: StateInfo) =>
      info.changes || (info.stored && this.get(key) !== weights.get(key));
    const kept = [...manifest.state].filter(([key, info]) => isKept(key, info));
    return writeCheckpoint(manifest, new Map(kept.map(([key]) => [key, this.get(key)])), notes);
  }

  /** It keeps the bytes. `path` is for the errors. */
  loadCheckpoint(path: string, bytes: Uint8Array): Notes {
    const { tensors, notes } = readCheckpoint(path, bytes, this.artifact.manifest);
    this.restart((info) => !info.changes);
    this.setAll(tensors);
    return notes;
  }
}
