// The safetensors format: the length of a header, the header as JSON, and then the tensors' bytes.

import * as v from "valibot";
import { ArtifactError, ensure, firstLine, InputError, kindOf, some } from "./errors.js";
import { Count, checked, Dims, mapOf, parseJson } from "./json.js";
import {
  accept,
  byteLength,
  bytesOf,
  copyOf,
  DTYPE_NAMES,
  DTYPES,
  type Named,
  named,
  onBytes,
  type Tensor,
  type TensorLike,
  type TensorType,
  typeText,
} from "./tensor.js";
import type { Bytes } from "./types.js";

const LENGTH_BYTES = 8;
const METADATA = "__metadata__";
const Entry = v.object({ dtype: v.string(), shape: Dims, data_offsets: v.strictTuple([Count, Count]) });

export interface TensorFile {
  /** The file's start, up to its first tensor. */
  header: Uint8Array;
  metadata: Map<string, string>;
  /** They share the file's memory. */
  tensors: Map<string, Tensor>;
}

export function asBytes(file: Bytes): Uint8Array {
  if (ArrayBuffer.isView(file)) return bytesOf(file);
  if (kindOf(file) === "an ArrayBuffer") return new Uint8Array(file);
  throw new InputError(`Expected a file's bytes, as a Uint8Array or an ArrayBuffer, and found ${kindOf(file)}.`);
}

function parse(bytes: Uint8Array): TensorFile {
  ensure(bytes.length >= LENGTH_BYTES, "it is too short");
  const start = LENGTH_BYTES + Number(new DataView(bytes.buffer, bytes.byteOffset).getBigUint64(0, true));
  ensure(start <= bytes.length, "its header is too long");
  const entries = checked(mapOf(v.unknown()), parseJson(bytes.subarray(LENGTH_BYTES, start)));
  const metadata = checked(mapOf(v.string()), entries.get(METADATA) ?? {});
  entries.delete(METADATA);

  const body = bytes.subarray(start);
  const tensors = new Map<string, Tensor>();
  const places: [number, number][] = [];
  for (const [name, entry] of entries) {
    const { dtype, shape: dims, data_offsets: place } = checked(Entry, entry);
    const type = DTYPE_NAMES.find((each) => DTYPES[each].stored === dtype);
    ensure(type, `'${name}' has an unknown dtype`);
    ensure(place[1] <= body.length, "it is cut short");
    ensure(place[1] - place[0] === byteLength({ type, dims }), `'${name}' has the wrong number of bytes`);
    tensors.set(name, onBytes({ type, dims }, body.subarray(...place)));
    places.push(place);
  }
  let covered = 0;
  for (const [from, to] of places.sort((one, other) => one[0] - other[0] || one[1] - other[1])) {
    ensure(from === covered, "its tensors overlap or leave gaps");
    covered = to;
  }
  ensure(covered === body.length, "it has bytes after its last tensor");
  return { header: bytes.subarray(0, start), metadata, tensors };
}

/** `path` is for the error. */
export function parseFile(path: string, bytes: Uint8Array): TensorFile {
  try {
    return parse(bytes);
  } catch (cause) {
    throw new ArtifactError(`${path} is not a whole safetensors file (${firstLine(cause)}).`, { cause });
  }
}

/** Throws ArtifactError unless the file holds exactly these tensors. */
export function expectTensors(path: string, { tensors }: TensorFile, types: Map<string, TensorType>): void {
  const missing = [...types.keys()].filter((key) => !tensors.has(key));
  if (missing.length) throw new ArtifactError(`${path} lacks the tensors ${some(missing.sort())}.`);
  for (const [key, tensor] of tensors) {
    const expected = types.get(key);
    if (!expected) throw new ArtifactError(`${path} holds tensors that the artifact does not have: '${key}'.`);
    if (typeText(tensor) !== typeText(expected)) {
      throw new ArtifactError(`${path}: expected '${key}' to be ${typeText(expected)}, and found ${typeText(tensor)}.`);
    }
  }
}

export function serialize(tensors: Map<string, Tensor>, metadata: Record<string, string>): Uint8Array<ArrayBuffer> {
  // The widest elements go first, so that each tensor is aligned.
  const ordered = [...tensors].sort(
    ([, one], [, other]) => byteLength({ ...other, dims: [] }) - byteLength({ ...one, dims: [] }),
  );
  const entries = [`"${METADATA}":${JSON.stringify(metadata)}`];
  let end = 0;
  for (const [name, tensor] of ordered) {
    const dtype = DTYPES[tensor.type].stored;
    if (!dtype || name === METADATA) {
      throw new InputError(`A safetensors file cannot hold '${name}', which is ${typeText(tensor)}.`);
    }
    const entry = { dtype, shape: tensor.dims, data_offsets: [end, end + tensor.data.byteLength] };
    entries.push(`${JSON.stringify(name)}:${JSON.stringify(entry)}`);
    end += tensor.data.byteLength;
  }
  const header = new TextEncoder().encode(`{${entries.join(",")}}`);
  const length = Math.ceil(header.length / LENGTH_BYTES) * LENGTH_BYTES;
  let at = LENGTH_BYTES + length;
  const file = new Uint8Array(at + end).fill(" ".charCodeAt(0), 0, at);
  new DataView(file.buffer).setBigUint64(0, BigInt(length), true);
  file.set(header, LENGTH_BYTES);
  for (const [, { data }] of ordered) {
    file.set(bytesOf(data), at);
    at += data.byteLength;
  }
  return file;
}

/** The tensors in a plain safetensors file, such as one of data or of weights. */
export function readTensors(file: Bytes): Record<string, Tensor> {
  const { tensors } = parseFile("The file", asBytes(file));
  return Object.fromEntries([...tensors].map(([name, tensor]) => [name, copyOf(tensor)]));
}

/** The bytes of a plain safetensors file with these tensors. */
export function writeTensors(tensors: Named<TensorLike>): Uint8Array<ArrayBuffer> {
  const given = [...named(tensors, "the tensors")];
  return serialize(new Map(given.map(([name, tensor]) => [name, accept(name, tensor)])), { format: "pt" });
}
