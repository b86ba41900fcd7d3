// A trainer for any artifact with ONNX graphs. It knows the artifact's files and nothing else.

import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import * as safetensors from "./safetensors.js";

export async function download(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`Cannot fetch ${url} (${response.status}).`);
  return response.arrayBuffer();
}

const tensor = ({ dtype, shape, data }) => new ort.Tensor(dtype, data, shape);

export class Trainer {
  state = new Map();
  sessions = {};

  static async load(folder) {
    const trainer = new Trainer();
    const manifest = (trainer.manifest = JSON.parse(new TextDecoder().decode(await download(`${folder}/manifest.json`))));
    if (!manifest.onnx) throw new Error(`${folder} has no ONNX graphs. Build it with --onnx.`);
    const stored = safetensors.read(await download(`${folder}/weights.safetensors`));
    for (const [key, { dtype, shape }] of Object.entries(manifest.state)) {
      const zeros = () => ({ dtype, shape, data: new safetensors.ARRAYS[dtype](shape.reduce((a, b) => a * b, 1)) });
      trainer.state.set(key, tensor(stored.get(key) ?? zeros()));
    }
    for (const entry of ["step", "predict"].filter((name) => name in manifest.onnx.models)) {
      const model = await download(`${folder}/${manifest.onnx.models[entry].file}`);
      trainer.sessions[entry] = await ort.InferenceSession.create(model);
    }
    return trainer;
  }

  // `batch` maps each input's name to { dtype, shape, data }. Returns the outputs by name.
  async run(entry, batch) {
    const { inputs, outputs } = this.manifest.onnx.models[entry];
    const feeds = Object.entries(inputs).map(([name, [role, key]]) => [name, role === "state" ? this.state.get(key) : tensor(batch[key])]);
    const results = await this.sessions[entry].run(Object.fromEntries(feeds));
    const fault = Number(results.fault.data[0]);
    if (fault) throw new Error(this.manifest.signatures[entry === "step" ? "train" : entry].guards[fault - 1].problem);
    for (const [name, [role, key]] of Object.entries(outputs)) {
      if (role === "state") this.state.set(key, results[name]);
    }
    return results;
  }

  // A file for load_checkpoint, as docs/format.md describes it.
  async checkpoint() {
    const kept = Object.entries(this.manifest.state).filter(([, s]) => s.written || ["optimizer", "random"].includes(s.role));
    const tensors = new Map(kept.map(([key, { dtype, shape }]) => [key, { dtype, shape, data: this.state.get(key).data }]));
    const header = { format: "trainexport-checkpoint", version: 1, artifact: this.manifest.id };
    const file = (sha256) => safetensors.write(tensors, { trainexport: JSON.stringify({ ...header, sha256 }) });
    const digest = await crypto.subtle.digest("SHA-256", await file("0".repeat(64)).arrayBuffer());
    return file([...new Uint8Array(digest)].map((byte) => byte.toString(16).padStart(2, "0")).join(""));
  }
}
