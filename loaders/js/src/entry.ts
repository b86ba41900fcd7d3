// One entry point, ready to call: it runs the ONNX model on the state and a batch, and takes on the new state.
import type { Artifact } from "./artifact.js";
import { type Batch, explainFault } from "./batch.js";
import { ArtifactError, damaged } from "./errors.js";
import { type Model, SEED, type Signature, signatureOf } from "./manifest.js";
import { Returned } from "./result.js";
import { type OnnxRuntime, Session } from "./runtime.js";
import type { State } from "./state.js";
import type { Tensor } from "./tensor.js";

export class Entry {
  readonly signature: Signature;
  /** Whether its graph makes random draws. */
  readonly draws: boolean;
  private readonly model: Model;
  private session?: Session;

  constructor(
    private readonly artifact: Artifact,
    private readonly name: string,
    private readonly ort: OnnxRuntime,
    private readonly sessionOptions?: object,
  ) {
    const { folder, manifest } = artifact;
    const model = manifest.onnx.models.get(name);
    if (!model)
      throw new ArtifactError(`${folder} cannot ${name}: ${manifest.unavailable.get(name) ?? "it has no such graph."}`);
    this.model = model;
    this.signature = signatureOf(manifest, name);
    this.draws = [...model.inputs.values()].some(([role, key]) => role === "state" && key === SEED);
  }

  private async open(): Promise<Session> {
    const path = `${this.artifact.folder}/${this.model.file}`;
    const session = await Session.open(
      this.ort,
      path,
      this.artifact.models.get(this.name) as Uint8Array,
      this.sessionOptions,
    );
    if (session.hasPorts(this.model.inputs, this.model.outputs)) return session;
    await session.release();
    throw damaged(path, "its inputs and outputs are not the manifest's");
  }

  /** With a seed, the graph draws from that one and not from the state's. */
  async run(state: State, batch: Batch, seed?: Tensor): Promise<Returned> {
    this.session ??= await this.open();
    const inputs = new Map<string, Tensor>();
    for (const [name, [role, key]] of this.model.inputs) {
      if (role === "batch") inputs.set(name, batch.get(key) as Tensor);
      else inputs.set(name, seed && key === SEED ? seed : state.get(key));
    }
    const results = await this.session.run(inputs);
    const returned = new Returned();
    for (const [name, [role, key]] of this.model.outputs) {
      const tensor = results.get(name) as Tensor;
      returned.add(role, key, role === "state" ? { ...state.get(key), data: tensor.data } : tensor);
    }
    const fault = returned.number("fault", "fault");
    if (fault) throw explainFault(this.signature, batch, fault);
    state.setAll(returned.withRole("state"));
    return returned;
  }

  async release(): Promise<void> {
    await this.session?.release();
  }
}
