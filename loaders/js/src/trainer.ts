import type { Artifact } from "./artifact.js";
import { checkedBatch } from "./batch.js";
import { checkedNotes } from "./checkpoint.js";
import { Entry } from "./entry.js";
import { ArtifactError, InputError, kindOf, some } from "./errors.js";
import { COUNTER, METHOD, rateKeys, SEED, UPDATES } from "./manifest.js";
import type { Outputs, Result, Returned } from "./result.js";
import type { OnnxRuntime } from "./runtime.js";
import { asBytes } from "./safetensors.js";
import { State } from "./state.js";
import { type Named, named, type Tensor, type TensorLike } from "./tensor.js";
import type { Bytes, Notes } from "./types.js";

/** As docs/format.md gives it. */
const EVALUATION_STRIDE = 0xd1b54a32d192ed03n;

export interface Options {
  /** Starts the random stream that dropout and all other draws come from. null asks the system. The default is 0. */
  seed?: number | bigint | null;
  /** The ONNX Runtime to use, such as the module `onnxruntime-node`. The default is `onnxruntime-web`. */
  ort?: OnnxRuntime;
  /** They go to `InferenceSession.create`. */
  sessionOptions?: object;
}

/** Where there are files. */
export interface Disk {
  read(path: string | URL): Promise<Uint8Array>;
  replace(path: string | URL, bytes: Uint8Array): Promise<void>;
}

/** The array wraps any integer into 64 bits. */
const int64 = (value: bigint): Tensor => ({ type: "int64", dims: [], data: BigInt64Array.of(value) });

function firstSeed(seed: Options["seed"] = 0): Tensor {
  if (seed === null) return int64(crypto.getRandomValues(new BigInt64Array(1))[0]);
  if (typeof seed === "bigint" || Number.isInteger(seed)) return int64(BigInt(seed));
  throw new InputError(`Expected the seed to be an integer or null, and found ${kindOf(seed)}.`);
}

/** Python's calls take these by position, which must not pass here for no options at all. */
function checkedOptions<T extends object>(options: T, ...names: string[]): T {
  if (kindOf(options) === "an Object" && Object.keys(options).every((name) => names.includes(name))) return options;
  throw new InputError(`Expected the options to be { ${names.join(", ")} }, and found ${kindOf(options)}.`);
}

/**
 * A model, its optimizer and its schedule, ready to train. `load` makes one.
 *
 * A batch is an object with a tensor for each of the artifact's inputs. A bad one throws `InputError` and changes
 * nothing. Calls take effect in the order in which they were made, and each copies its arguments at once.
 */
export class Trainer {
  readonly #artifact: Artifact;
  readonly #state: State;
  readonly #newEntry: (name: string) => Entry;
  readonly #disk?: Disk;
  readonly #entries = new Map<string, Entry>();
  #lastTurn: Promise<unknown> = Promise.resolve();
  #waiting = 0;
  #isReleased = false;
  /** The number of evaluations since the last step or checkpoint load, and the random counter then. */
  #evaluations = { count: 0n, at: 0n };

  /** @internal */
  constructor(artifact: Artifact, ort: OnnxRuntime, options: Options, disk?: Disk) {
    const [narrow] = [...artifact.manifest.state].filter(([, { type }]) => type === "bfloat16");
    if (narrow) {
      throw new ArtifactError(
        `${artifact.folder} holds '${narrow[0]}' in bfloat16, which ONNX Runtime for JavaScript cannot take. ` +
          'Build it from a float32 model, with frozen="int8" or "int4" if it must be small.',
      );
    }
    this.#artifact = artifact;
    this.#state = new State(artifact);
    this.#state.setAll([[SEED, firstSeed(options.seed)]]);
    this.#newEntry = (name) => new Entry(artifact, name, ort, options.sessionOptions);
    this.#disk = disk;
  }

  /** Run an action after those of all earlier calls, and at once if there are none. */
  async #inTurn<T>(action: () => T | Promise<T>): Promise<T> {
    if (this.#isReleased) throw new InputError("This trainer has been released. Load the artifact again.");
    const done = this.#waiting ? this.#lastTurn.then(action) : action();
    if (done instanceof Promise) {
      const leave = () => this.#waiting--;
      this.#waiting++;
      this.#lastTurn = done.then(leave, leave);
    }
    return done;
  }

  #scalar(key: string): bigint {
    return BigInt(this.#state.get(key).data[0]);
  }

  /** These calls write no state, so each gets a seed of its own. A resumed run then draws as one that never stopped. */
  #nextEvaluationSeed(): Tensor {
    const at = this.#scalar(COUNTER);
    this.#evaluations = { at, count: at === this.#evaluations.at ? this.#evaluations.count + 1n : 1n };
    return int64(this.#scalar(SEED) + this.#evaluations.count * EVALUATION_STRIDE);
  }

  #entry(name: string): Entry {
    const entry = this.#entries.get(name) ?? this.#newEntry(name);
    this.#entries.set(name, entry);
    return entry;
  }

  #run(name: string, given: Named<TensorLike>): Promise<Returned> {
    const entry = this.#entry(name);
    const batch = checkedBatch(entry.signature, given);
    const needsSeed = entry.draws && (name === "evaluate" || name === "predict");
    return this.#inTurn(() => entry.run(this.#state, batch, needsSeed ? this.#nextEvaluationSeed() : undefined));
  }

  async #result(name: string, batch: Named<TensorLike>): Promise<Result> {
    return (await this.#run(name, batch)).result(this.#entry(name).signature.outputs);
  }

  /** Train on one batch: forward, backward and update. */
  step(batch: Named<TensorLike> = {}): Promise<Result> {
    return this.#result("step", batch);
  }

  /** The loss of a batch in eval mode. It changes nothing. */
  evaluate(batch: Named<TensorLike>): Promise<Result> {
    return this.#result("evaluate", batch);
  }

  /** The model's outputs in eval mode, for a batch without its target. It changes nothing. */
  async predict(batch: Named<TensorLike>): Promise<Outputs> {
    return (await this.#result("predict", batch)).outputs;
  }

  /** The gradients that the next step would find, by the parameters' names. It changes nothing. */
  async gradients(batch: Named<TensorLike>): Promise<Record<string, Tensor>> {
    const returned = await this.#run("gradients", batch);
    // As in eager, a parameter has none if the batch takes a branch that does not use it.
    const isReached = (key: string) => {
      const state = this.#artifact.manifest.state.get(key);
      return state && returned.number("gradient", state.reached) !== 0;
    };
    return Object.fromEntries([...returned.withRole("gradient")].filter(([key]) => isReached(key)));
  }

  /** Run one of the methods that the build was given, and return what it does. It may change the state. */
  async call(method: string, batch: Named<TensorLike> = {}): Promise<Outputs> {
    const entries = [...this.#artifact.models.keys()].filter((name) => name.startsWith(METHOD));
    const methods = entries.map((name) => name.slice(METHOD.length));
    if (!methods.includes(method)) {
      const known = methods.length ? `It has ${some(methods, 20)}.` : "It was built without methods.";
      throw new InputError(`The artifact has no method ${kindOf(method)}. ${known}`);
    }
    return (await this.#result(METHOD + method, batch)).outputs;
  }

  /** Update now with the gradients that have been accumulated. It gives null if none were waiting. */
  async flush(): Promise<Result | null> {
    const result = this.#artifact.models.has("flush") ? await this.#result("flush", {}) : null;
    return result?.updated ? result : null;
  }

  /** The number of optimizer updates since the build or `resetOptimizer`. */
  get updates(): number {
    return Number(this.#scalar(UPDATES));
  }

  /** The next update's learning rate, or a frozen array with each parameter group's. One number sets them all. */
  get lr(): number | readonly number[] {
    const rates = rateKeys(this.#artifact.manifest).map((key) => Number(this.#state.get(key).data[0]));
    return rates.length === 1 ? rates[0] : Object.freeze(rates);
  }

  set lr(value: number | readonly number[]) {
    const keys = rateKeys(this.#artifact.manifest);
    const rates: number[] = Array.isArray(value) ? [...value] : keys.map(() => value);
    for (const rate of rates) {
      if (Number.isFinite(rate) && rate >= 0) continue;
      throw new InputError(
        `Expected a learning rate to be a finite number that is not negative, and found ${kindOf(rate)}.`,
      );
    }
    if (rates.length !== keys.length) {
      throw new InputError(
        `Expected one learning rate, or one for each of ${keys.length} groups, and found ${rates.length}.`,
      );
    }
    const tensors = rates.map((rate): Tensor => ({ type: "float64", dims: [], data: Float64Array.of(rate) }));
    if (!this.#isReleased) this.#inTurn(() => this.#state.setAll(keys.map((key, group) => [key, tensors[group]])));
  }

  /** Put the optimizer, the schedule and any accumulated gradients back as in a new trainer. The weights stay. */
  resetOptimizer(): Promise<void> {
    return this.#inTurn(() => this.#state.restart((info) => info.restarts));
  }

  /** Copy out the parameters and buffers under PyTorch's names. With `trainable`, only those that training changes. */
  async stateDict(options: { trainable?: boolean } = {}): Promise<Record<string, Tensor>> {
    const { trainable = false } = checkedOptions(options, "trainable");
    return this.#inTurn(() => this.#state.stateDict(trainable));
  }

  /** Replace parameters and buffers. Unless `strict`, names may be left out. The optimizer's state stays. */
  async loadStateDict(weights: Named<TensorLike>, options: { strict?: boolean } = {}): Promise<void> {
    const { strict = true } = checkedOptions(options, "strict");
    const accepted = this.#state.acceptWeights(named(weights, "the state dict"), strict);
    return this.#inTurn(() => this.#state.loadWeights(accepted));
  }

  #requireDisk(): Disk {
    if (!this.#disk) throw new InputError("There are no files here. Use a checkpoint's bytes, and not a path.");
    return this.#disk;
  }

  /**
   * The bytes of a checkpoint: all that training has changed, and any `notes` of your own that JSON can hold.
   * Under Node, they also replace the file at `path` in one move, so that a kill leaves the earlier one whole.
   */
  async saveCheckpoint(options: { path?: string | URL; notes?: Notes } = {}): Promise<Uint8Array<ArrayBuffer>> {
    const { path, notes = {} } = checkedOptions(options, "path", "notes");
    const ownNotes = checkedNotes(notes);
    return this.#inTurn(async () => {
      const bytes = this.#state.toCheckpoint(ownNotes);
      if (path !== undefined) await this.#requireDisk().replace(path, bytes);
      return bytes;
    });
  }

  /** Continue from a checkpoint that any loader saved: its bytes, or under Node its path. It gives the notes. */
  async loadCheckpoint(checkpoint: Bytes | string | URL): Promise<Notes> {
    const take = (path: string, bytes: Uint8Array) => {
      const notes = this.#state.loadCheckpoint(path, bytes);
      this.#evaluations.count = 0n;
      return notes;
    };
    if (typeof checkpoint === "string" || checkpoint instanceof URL) {
      return this.#inTurn(async () => take(String(checkpoint), await this.#requireDisk().read(checkpoint)));
    }
    const bytes = new Uint8Array(asBytes(checkpoint));
    return this.#inTurn(() => take("The checkpoint", bytes));
  }

  /** Free ONNX Runtime's memory, which the garbage collector cannot. The trainer takes no calls after this. */
  async release(): Promise<void> {
    if (this.#isReleased) return;
    const done = this.#inTurn(() => Promise.all([...this.#entries.values()].map((entry) => entry.release())));
    this.#isReleased = true;
    await done;
  }
}
