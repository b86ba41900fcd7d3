import { InputError, kindOf } from "./errors.js";

/** For each dtype, the array that holds it and its name in a safetensors file. */
export const DTYPES = {
  bool: { array: Uint8Array, stored: "BOOL" },
  uint8: { array: Uint8Array, stored: "U8" },
  int8: { array: Int8Array, stored: "I8" },
  int16: { array: Int16Array, stored: "I16" },
  int32: { array: Int32Array, stored: "I32" },
  int64: { array: BigInt64Array, stored: "I64" },
  float16: { array: Uint16Array, stored: "F16" },
  bfloat16: { array: Uint16Array, stored: "BF16" },
  float32: { array: Float32Array, stored: "F32" },
  float64: { array: Float64Array, stored: "F64" },
  complex64: { array: Float32Array, stored: "C64" },
  complex128: { array: Float64Array, stored: undefined },
} as const;

export type Dtype = keyof typeof DTYPES;
export const DTYPE_NAMES = Object.keys(DTYPES) as Dtype[];

export type Data =
  Uint8Array | Int8Array | Int16Array | Uint16Array | Int32Array | BigInt64Array | Float32Array | Float64Array;

export interface TensorType {
  readonly type: Dtype;
  readonly dims: readonly number[];
}

/** A contiguous array in row-major order. 16-bit floats are their bits, and a complex number is two elements. */
export interface Tensor extends TensorType {
  readonly data: Data;
}

/** A `Tensor`, an `ort.Tensor`, or `{ data, dims }`. It needs a `type` only for 16-bit floats and complex numbers. */
export interface TensorLike {
  readonly data: ArrayBufferView | readonly unknown[];
  readonly dims: readonly number[];
  readonly type?: string;
}

export const isComplex = (type: string): boolean => type.startsWith("complex");
export const shapeText = (dims: readonly unknown[]): string => `[${dims.join(", ")}]`;
export const typeText = ({ type, dims }: TensorType): string => type + shapeText(dims);
export const countOf = (dims: readonly number[]): number => dims.reduce((count, size) => count * size, 1);

const lengthOf = ({ type, dims }: TensorType): number => countOf(dims) * (isComplex(type) ? 2 : 1);
export const byteLength = (like: TensorType): number => lengthOf(like) * DTYPES[like.type].array.BYTES_PER_ELEMENT;
export const bytesOf = (data: ArrayBufferView): Uint8Array =>
  new Uint8Array(data.buffer, data.byteOffset, data.byteLength);

export function zeros({ type, dims }: TensorType): Tensor {
  return { type, dims, data: new DTYPES[type].array(lengthOf({ type, dims })) };
}

/** A tensor on these very bytes, or on a copy if they are not aligned. */
export function onBytes({ type, dims }: TensorType, bytes: Uint8Array): Tensor {
  const { array } = DTYPES[type];
  const { buffer, byteOffset } = bytes.byteOffset % array.BYTES_PER_ELEMENT === 0 ? bytes : new Uint8Array(bytes);
  return { type, dims, data: new array(buffer as ArrayBuffer, byteOffset, lengthOf({ type, dims })) };
}

export function copyOf({ type, dims, data }: TensorType & { data: ArrayBufferView }): Tensor {
  return onBytes({ type, dims: [...dims] }, new Uint8Array(bytesOf(data)));
}

/** Of two tensors of one type. NaN equals NaN. */
export function sameValues(first: Tensor, second: Tensor): boolean {
  return first.data.every((value, at) => value === second.data[at] || Object.is(value, second.data[at]));
}

const BY_ARRAY: Record<string, Dtype | undefined> = {
  Uint8Array: "uint8",
  Uint8ClampedArray: "uint8",
  Int8Array: "int8",
  Int16Array: "int16",
  Int32Array: "int32",
  BigInt64Array: "int64",
  Float16Array: "float16",
  Float32Array: "float32",
  Float64Array: "float64",
};

/** The dtype that a caller's tensor has, if its array and its own `type` agree on one. */
function dtypeOf(data: unknown, stated: string | undefined, expected: Dtype | undefined): Dtype | undefined {
  const array = ArrayBuffer.isView(data) ? (data as Data)[Symbol.toStringTag] : "";
  const plain = BY_ARRAY[array];
  if (stated === undefined) return plain === "uint8" && expected === "bool" ? "bool" : plain;
  return DTYPE_NAMES.find((type) => type === stated && (type === plain || DTYPES[type].array.name === array));
}

/** A copy of a caller's tensor, which must be of the `expected` dtype if there is one. */
export function accept(name: string, value: TensorLike, expected?: Dtype): Tensor {
  const { data, dims, type: stated } = Object(value) as Partial<TensorLike>;
  if (data === undefined || !Array.isArray(dims) || !dims.every((size) => Number.isSafeInteger(size) && size >= 0)) {
    const found =
      data === undefined ? kindOf(value) : `the dims ${Array.isArray(dims) ? shapeText(dims) : kindOf(dims)}`;
    throw new InputError(`Expected '${name}' to be a tensor, as in { data, dims }, and found ${found}.`);
  }
  const type = dtypeOf(data, stated, expected);
  if (!type || (expected && type !== expected)) {
    const wanted = expected ? `a tensor of ${expected} (${kindOf(new DTYPES[expected].array(0))})` : "in a typed array";
    const found = type ? `one of ${type}` : `${kindOf(data)} with ${stated ? `the type '${stated}'` : "no type"}`;
    throw new InputError(`Expected '${name}' to be ${wanted}, and found ${found}. Convert it first.`);
  }
  const { length } = data as Data;
  if (length !== lengthOf({ type, dims })) {
    const wanted = `${lengthOf({ type, dims })} elements for the dims ${shapeText(dims)}`;
    throw new InputError(`Expected '${name}' to have ${wanted}, and found ${length}.`);
  }
  if (type === "bool" && (data as Uint8Array).some((byte) => byte > 1)) {
    throw new InputError(`Expected '${name}' to have only 0 and 1 as its bools.`); // ONNX Runtime would compute with it
  }
  return copyOf({ type, dims, data: data as Data });
}

export type Named<T> = Readonly<Record<string, T>> | ReadonlyMap<string, T>;

/** A caller's tensors by name. `what` is for the error. */
export function named(tensors: Named<TensorLike>, what: string): Map<string, TensorLike> {
  if (tensors instanceof Map) return tensors;
  if (Object(tensors) !== tensors || Array.isArray(tensors) || ArrayBuffer.isView(tensors)) {
    throw new InputError(`Expected ${what} to be an object with a tensor for each name, and found ${kindOf(tensors)}.`);
  }
  return new Map(Object.entries(tensors));
}
