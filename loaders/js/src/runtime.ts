// The few parts of ONNX Runtime's JavaScript API that a trainer needs. Its packages for the web and Node both have them.
import { ArtifactError, firstLine, InputError, TrainexportError } from "./errors.js";
import { bytesOf, copyOf, type Dtype, isComplex, onBytes, type Tensor } from "./tensor.js";

interface OrtTensor {
  readonly type: string;
  readonly dims: readonly number[];
  readonly data: unknown;
}

interface OrtSession {
  readonly inputNames: readonly string[];
  readonly outputNames: readonly string[];
  run(feeds: never, options: never): Promise<Record<string, OrtTensor>>;
  release(): Promise<void>;
}

/** The module `onnxruntime-web`, `onnxruntime-node` or another with their interface. */
export interface OnnxRuntime {
  readonly Tensor: new (type: never, data: never, dims: readonly number[]) => OrtTensor;
  readonly InferenceSession: { create(model: Uint8Array, options: never): Promise<OrtSession> };
  readonly env?: { readonly wasm?: { readonly proxy?: boolean } };
}

/** The runtime's own log would repeat the errors that it throws. */
const QUIET = { logSeverityLevel: 4 };

export class Session {
  private constructor(
    private readonly ort: OnnxRuntime,
    private readonly session: OrtSession,
  ) {}

  /** `path` is for the errors. */
  static async open(ort: OnnxRuntime, path: string, model: Uint8Array, options?: object): Promise<Session> {
    try {
      const bytes = ort.env?.wasm?.proxy ? model.slice() : model;
      return new Session(ort, await ort.InferenceSession.create(bytes, { ...QUIET, ...options } as never));
    } catch (cause) {
      throw new ArtifactError(`ONNX Runtime cannot load ${path}: ${firstLine(cause)}`, { cause });
    }
  }

  /** Whether these are its inputs and its outputs. */
  hasPorts(inputs: Map<string, unknown>, outputs: Map<string, unknown>): boolean {
    const same = (names: readonly string[], ports: Map<string, unknown>) =>
      names.length === ports.size && names.every((name) => ports.has(name));
    return same(this.session.inputNames, inputs) && same(this.session.outputNames, outputs);
  }

  /** A model takes a complex tensor as a real one with a further last axis of 2. */
  private toRuntime(tensor: Tensor): OrtTensor {
    // With a proxy, onnxruntime-web moves its inputs' memory to a worker.
    const { type, dims, data } = this.ort.env?.wasm?.proxy ? copyOf(tensor) : tensor;
    if (!isComplex(type)) return new this.ort.Tensor(type as never, data as never, dims);
    return new this.ort.Tensor((type === "complex64" ? "float32" : "float64") as never, data as never, [...dims, 2]);
  }

  async run(inputs: Map<string, Tensor>): Promise<Map<string, Tensor>> {
    const feeds = Object.fromEntries([...inputs].map(([name, tensor]) => [name, this.toRuntime(tensor)]));
    let results: Record<string, OrtTensor>;
    try {
      results = await this.session.run(feeds as never, QUIET as never);
    } catch (cause) {
      const problem = firstLine(cause);
      if (/alloc|memory/i.test(problem)) throw new TrainexportError(`Memory ran out: ${problem}`, { cause });
      throw new InputError(`The model failed on this batch: ${problem}`, { cause });
    }
    const asTensor = ({ type, dims, data }: OrtTensor) =>
      onBytes({ type: type as Dtype, dims }, bytesOf(data as ArrayBufferView));
    return new Map(Object.entries(results).map(([name, tensor]) => [name, asTensor(tensor)]));
  }

  release(): Promise<void> {
    return this.session.release();
  }
}
