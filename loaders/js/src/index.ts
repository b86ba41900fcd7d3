import { loadFrom, type Source } from "./loading.js";
import type { Options, Trainer } from "./trainer.js";

export { ArtifactError, InputError, TrainexportError } from "./errors.js";
export type { Result } from "./result.js";
export { readTensors, writeTensors } from "./safetensors.js";
export type { Tensor, TensorLike } from "./tensor.js";
export type { Options, Source, Trainer };

/** Open an artifact that was built with `onnx=True`, ready to train. It is checked against its manifest first. */
export function load(source: Source, options: Options = {}): Promise<Trainer> {
  return loadFrom(source, options);
}
