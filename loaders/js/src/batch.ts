// Checking a batch against a signature, and wording what a graph's fault says of one.
import { InputError } from "./errors.js";
import { type Signature, WRONG_SIZES } from "./manifest.js";
import { accept, type Named, named, shapeText, type Tensor, type TensorLike } from "./tensor.js";

export type Batch = Map<string, Tensor>;

function accepted({ tensors }: Signature, given: Map<string, TensorLike>): Batch {
  const usage = `The arguments are (${[...tensors.keys()].join(", ")}).`;
  for (const name of given.keys()) {
    if (!tensors.has(name)) throw new InputError(`Found the unknown argument '${name}'. ${usage}`);
  }
  const batch: Batch = new Map();
  for (const [key, { dtype }] of tensors) {
    const value = given.get(key);
    if (value === undefined) throw new InputError(`The argument '${key}' is missing. ${usage}`);
    batch.set(key, accept(key, value, dtype));
  }
  return batch;
}

function checkSizes(signature: Signature, batch: Batch): void {
  const inputs = [...signature.tensors].map(([key, { shape }]) => {
    const dims = batch.get(key)?.dims ?? [];
    return {
      key,
      shape,
      dims,
      problem: `Expected '${key}' to have shape ${shapeText(shape)}, and found ${shapeText(dims)}.`,
    };
  });
  const found = new Map<string | number, { size: number; key: string }>();
  for (const { key, shape, dims, problem } of inputs) {
    if (dims.length !== shape.length) throw new InputError(problem);
    shape.forEach((name, axis) => {
      if (typeof name === "string" && signature.dims.has(name) && !found.has(name))
        found.set(name, { size: dims[axis], key });
    });
  }
  for (const [name, { min, max, note }] of signature.dims) {
    const dim = found.get(name);
    if (!dim || (dim.size >= min && dim.size <= (max ?? dim.size))) continue;
    const allowed = max === null ? `at least ${min}` : `from ${min} to ${max}`;
    const problem = `Expected ${name} to be ${allowed}, and found ${dim.size} in '${dim.key}'.`;
    throw new InputError(dim.size === 1 ? `${problem} ${note}`.trim() : problem);
  }
  for (const { shape, dims, problem } of inputs) {
    shape.forEach((size, axis) => {
      if (typeof size === "number" && size !== dims[axis])
        throw new InputError(`${problem} ${signature.static_note}`.trim());
      const dim = found.get(size);
      if (dim && dim.size !== dims[axis])
        throw new InputError(`${problem} Here ${size} is ${dim.size} in '${dim.key}'.`);
    });
  }
}

/** A copy of a caller's batch. It leaves constraints, and sizes that are expressions, to the graph. */
export function checkedBatch(signature: Signature, given: Named<TensorLike>): Batch {
  const batch = accepted(signature, named(given, "the batch"));
  checkSizes(signature, batch);
  return batch;
}

function rangeOf({ data }: Tensor): string {
  let [low, high] = [data[0], data[0]];
  for (const value of data) {
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return `holds values from ${low} to ${high}`;
}

export function explainFault({ guards }: Signature, batch: Batch, fault: number): InputError {
  const guard = guards[fault - 1] ?? { problem: "The graph refused this batch.", inputs: [] };
  const seen = [...batch].flatMap(([key, tensor]) => {
    if (guard.problem.startsWith(WRONG_SIZES)) return `'${key}' has shape ${shapeText(tensor.dims)}`;
    return guard.inputs.includes(key) && tensor.data.length ? `'${key}' ${rangeOf(tensor)}` : [];
  });
  const found = seen.length ? ` In this batch ${seen.join(", and ")}.` : "";
  return new InputError(`${guard.problem}${found} Nothing has changed.`);
}
