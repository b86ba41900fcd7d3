// What a loader needs of manifest.json. docs/format.md and the schemas explain each field.
import * as v from "valibot";
import { ArtifactError, damaged, ensure, firstLine } from "./errors.js";
import { Count, checked, Dims, mapOf, parseJson } from "./json.js";
import { byteLength, countOf, DTYPE_NAMES, type Dtype } from "./tensor.js";

export const MANIFEST = "manifest.json";
export const WEIGHTS = "weights.safetensors";
export const SEED = "random/seed";
export const COUNTER = "random/counter";
export const UPDATES = "optimizer/updates";
/** The entry point of a method is this and the method's name. */
export const METHOD = "call_";
/** How the problem of a guard on sizes starts. */
export const WRONG_SIZES = "The model does not take these sizes:";

const NEWEST_VERSION = 2;
const MAX_BYTES = 64 << 20;
// State that starts as zeros takes no room in the file. Optimizers and accumulators need at most 4 times the weights.
const ZEROS_PER_STORED_BYTE = 16;
const ZEROS_ALLOWANCE = 16 << 20;

/** The structure of a model's outputs. */
export type Tree =
  | { is: "tensor"; key: string }
  | { is: "fixed"; value: unknown }
  | { is: "sequence"; items: Tree[] }
  | { is: "mapping"; fields: Map<string, Tree> };

const Tree: v.GenericSchema<unknown, Tree> = v.lazy(() =>
  v.variant("is", [
    v.object({ is: v.literal("tensor"), key: v.string() }),
    v.object({ is: v.literal("fixed"), value: v.unknown() }),
    v.object({ is: v.literal("sequence"), items: v.array(Tree) }),
    v.object({ is: v.literal("mapping"), fields: mapOf(Tree) }),
  ]),
);

const Text = v.optional(v.string(), "");
const Texts = v.optional(v.array(v.string()), []);
const Flag = v.optional(v.boolean(), false);
const Sha256 = v.pipe(v.string(), v.regex(/^[0-9a-f]{64}$/));
const Ports = mapOf(v.strictTuple([v.string(), v.string()]));

const State = v.pipe(
  v.object({
    role: v.string(),
    dtype: v.picklist(DTYPE_NAMES),
    shape: Dims,
    keys: Texts,
    stored: v.optional(v.boolean(), true),
    written: Flag,
    restarts: Flag,
    reached: Text,
  }),
  v.transform(({ role, dtype, shape, restarts, ...others }) => ({
    ...others,
    type: dtype,
    dims: shape,
    /** Whether every checkpoint holds it. */
    changes: others.written || role === "optimizer" || role === "random",
    /** Whether a reset of the optimizer puts it back. */
    restarts: restarts || role === "optimizer" || role === "accumulator",
  })),
);

const Packed = v.pipe(
  v.object({
    dtype: v.picklist(["float16", "bfloat16", "float32", "float64"]),
    shape: v.pipe(Dims, v.minLength(2)),
    bits: v.picklist([4, 8, 16]),
    keys: Texts,
  }),
  v.transform(({ dtype, shape, ...others }) => ({ ...others, type: dtype, dims: shape })),
);

const Signature = v.object({
  tensors: mapOf(v.object({ dtype: v.picklist(DTYPE_NAMES), shape: v.array(v.union([Count, v.string()])) })),
  dims: v.optional(mapOf(v.object({ min: Count, max: v.nullish(Count, null), note: Text })), {}),
  constraints: Texts,
  guards: v.optional(v.array(v.object({ problem: v.string(), inputs: Texts })), []),
  outputs: v.nullish(Tree, null),
  static_note: Text,
});

const Model = v.object({ file: v.string(), inputs: Ports, outputs: Ports });

const Manifest = v.object({
  id: Sha256,
  signatures: mapOf(Signature),
  state: mapOf(State),
  recipe: v.object({ groups: v.array(v.unknown()) }),
  files: mapOf(v.object({ size: Count, sha256: Sha256 })),
  unavailable: v.optional(mapOf(v.string()), {}),
  onnx: v.object({ models: mapOf(Model) }),
  packed: v.optional(mapOf(Packed), {}),
});

export type State = v.InferOutput<typeof State>;
export type Packed = v.InferOutput<typeof Packed>;
export type Signature = v.InferOutput<typeof Signature>;
export type Model = v.InferOutput<typeof Model>;
export type Manifest = v.InferOutput<typeof Manifest>;

export const rateKeys = ({ recipe }: Manifest): string[] => recipe.groups.map((_, at) => `optimizer/group${at}/lr`);
export const partKey = (key: string, name: string): string => `packed/${name}/${key}`;

/** For `flush`, which takes no batch, it has only the guards. */
export function signatureOf(manifest: Manifest, entry: string): Signature {
  const hasItsOwn = entry === "evaluate" || entry === "predict" || entry.startsWith(METHOD);
  const signature = manifest.signatures.get(hasItsOwn ? entry : "train");
  ensure(signature, `'${entry}' has no signature`);
  return entry === "flush" ? { ...signature, tensors: new Map(), outputs: null } : signature;
}

function checkState(manifest: Manifest): void {
  let zeros = 0;
  for (const [key, state] of manifest.state) {
    ensure(state.stored || !state.keys.length, `the weight '${key}' is not stored`);
    if (!state.stored) zeros += byteLength(state);
  }
  const allowed = ZEROS_PER_STORED_BYTE * (manifest.files.get(WEIGHTS)?.size ?? 0) + ZEROS_ALLOWANCE;
  ensure(zeros <= allowed, "its state starts with more bytes of zeros than the limit");
  const ensureScalar = (key: string, type: Dtype) => {
    const found = manifest.state.get(key);
    ensure(found?.type === type && !found.dims.length && found.changes, `it lacks the ${type} scalar '${key}'`);
  };
  for (const key of [SEED, COUNTER, UPDATES]) ensureScalar(key, "int64");
  for (const key of rateKeys(manifest)) ensureScalar(key, "float64");
}

function checkPacked(manifest: Manifest, key: string, { dims, bits }: Packed): void {
  const problem = `the parts of '${key}' do not fit it`;
  const part = (name: string) => {
    const found = manifest.state.get(partKey(key, name));
    ensure(found?.stored && !found.changes && found.dims.length === 2 && found.dims[0] === dims[0], problem);
    return found;
  };
  const codes = part("codes");
  const columns = countOf(dims.slice(1));
  ensure(!manifest.state.has(key) && countOf(dims) > 0, problem);
  if (bits === 16) {
    ensure(codes.type === "bfloat16" && codes.dims[1] === columns, problem);
    return;
  }
  const length = (codes.dims[1] * 8) / bits;
  const groups = part("scales").dims[1];
  ensure(codes.type === "uint8" && length >= columns && length % groups === 0, problem);
  for (const each of [part("scales"), part("minimums")]) {
    ensure(each.type.includes("float") && each.dims[1] === groups, problem);
  }
}

function checkModel(manifest: Manifest, { file, inputs, outputs }: Model, { tensors }: Signature): void {
  const problem = `it does not list ${file} rightly`;
  for (const [name, [role, key]] of inputs) {
    const isState = role === "state" && manifest.state.has(key) && name.startsWith(`state/${key}`);
    ensure(isState || (role === "batch" && tensors.has(key) && name.startsWith(key)), problem);
  }
  for (const [name, [role, key]] of outputs) {
    if (role === "state") ensure(manifest.state.get(key)?.written && name.startsWith(`next/${key}`), problem);
    else ensure(role === "output" || !name.startsWith("next/"), problem);
  }
  ensure(!tensors.size || [...outputs.values()].some(([role]) => role === "fault"), problem);
}

/** This package evaluates no expression, and the first release's ONNX models do not either. */
function hasUncheckedSizes({ tensors, dims, constraints, guards }: Signature): boolean {
  const sizes = [...tensors.values()].flatMap(({ shape }) => shape);
  const hasExpressions = constraints.length > 0 || sizes.some((size) => typeof size === "string" && !dims.has(size));
  return hasExpressions && !guards.some(({ problem }) => problem.startsWith(WRONG_SIZES));
}

function checkedManifest(folder: string, json: unknown): Manifest {
  const { format, version, kind, onnx } = Object(json);
  const path = `${folder}/${MANIFEST}`;
  if (format !== "trainexport") throw new ArtifactError(`${path} is not a trainexport manifest.`);
  ensure(Number.isInteger(version) && version >= 1, `${version} is not a format version`);
  if (version > NEWEST_VERSION) {
    const readable = `this trainexport reads versions up to ${NEWEST_VERSION}`;
    throw new ArtifactError(`${path} has format version ${version}, and ${readable}. Upgrade trainexport.`);
  }
  if (kind === "stage") throw new ArtifactError(`${folder} is a stage, which runs only in Python.`);
  const remedy = "Run `trainexport onnx` on it.";
  if (!onnx) throw new ArtifactError(`${folder} has no ONNX graphs. ${remedy}`);

  const manifest = checked(Manifest, json);
  const { models } = manifest.onnx;
  models.delete("update"); // it serves data parallelism
  ensure(models.has("step"), "it lacks the entry point 'step'");
  for (const file of [WEIGHTS, ...[...models.values()].map((model) => model.file)]) {
    const isInside = /^[\w.-]+(\/[\w.-]+)*$/.test(file) && !file.split("/").includes("..");
    ensure(isInside, `the path '${file}' leaves the artifact's folder`);
    ensure(manifest.files.has(file), `it has no checksum for '${file}'`);
  }
  checkState(manifest);
  for (const [key, packed] of manifest.packed) checkPacked(manifest, key, packed);
  for (const [entry, model] of models) {
    const signature = signatureOf(manifest, entry);
    checkModel(manifest, model, signature);
    if (hasUncheckedSizes(signature)) {
      const problem = "has ONNX graphs from an earlier release, which do not check a batch's sizes";
      throw new ArtifactError(`${folder} ${problem}. ${remedy} Its checkpoints stay valid.`);
    }
  }
  return manifest;
}

/** Throws ArtifactError unless it is consistent, and of an artifact that this package can train. */
export function parseManifest(folder: string, bytes: Uint8Array): Manifest {
  try {
    ensure(bytes.length <= MAX_BYTES, `it has more bytes than the limit of ${MAX_BYTES}`);
    return checkedManifest(folder, parseJson(bytes));
  } catch (error) {
    throw error instanceof ArtifactError
      ? error
      : damaged(`${folder}/${MANIFEST}`, `it is not valid (${firstLine(error)})`);
  }
}
