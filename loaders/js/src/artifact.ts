// An artifact's files, once each has proved to be what the manifest says. Only those that JavaScript needs are read.

import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex } from "@noble/hashes/utils.js";
import { ArtifactError, damaged, firstLine, TrainexportError } from "./errors.js";
import { MANIFEST, type Manifest, parseManifest, WEIGHTS } from "./manifest.js";
import { asBytes, expectTensors, parseFile } from "./safetensors.js";
import type { Tensor } from "./tensor.js";
import type { ReadFile } from "./types.js";

export interface Artifact {
  folder: string;
  manifest: Manifest;
  weights: Map<string, Tensor>;
  /** By entry point. */
  models: Map<string, Uint8Array>;
}

export async function openArtifact(folder: string, readFile: ReadFile): Promise<Artifact> {
  async function read(name: string): Promise<Uint8Array | undefined> {
    try {
      const file = await readFile(name);
      return file ? asBytes(file) : undefined;
    } catch (cause) {
      if (cause instanceof TrainexportError) throw cause;
      throw new ArtifactError(`Cannot read ${folder}/${name}: ${firstLine(cause)}.`, { cause });
    }
  }

  async function readChecked(name: string): Promise<Uint8Array> {
    const [path, expected, bytes] = [`${folder}/${name}`, manifest.files.get(name), await read(name)];
    if (!bytes) throw damaged(path, "the file is missing");
    if (bytes.length !== expected?.size)
      throw damaged(path, `expected ${expected?.size} bytes and found ${bytes.length}`);
    if (bytesToHex(sha256(bytes)) !== expected.sha256) {
      throw damaged(path, "its checksum is not the manifest's, so it was altered or damaged");
    }
    return bytes;
  }

  const listing = await read(MANIFEST);
  if (!listing) {
    const remedy = "Expected the folder that `trainexport build` wrote.";
    throw new ArtifactError(`${folder} is not an artifact: it has no ${MANIFEST}. ${remedy}`);
  }
  const manifest = parseManifest(folder, listing);
  const entries = [...manifest.onnx.models];
  const [stored, ...models] = await Promise.all([WEIGHTS, ...entries.map(([, { file }]) => file)].map(readChecked));
  const weights = parseFile(`${folder}/${WEIGHTS}`, stored);
  expectTensors(`${folder}/${WEIGHTS}`, weights, new Map([...manifest.state].filter(([, state]) => state.stored)));
  return {
    folder,
    manifest,
    weights: weights.tensors,
    models: new Map(entries.map(([name], at) => [name, models[at]])),
  };
}

/** The files of the folder at a URL. Its query, such as a signature, goes with each of them. */
export function overHttp(folder: string | URL): ReadFile {
  return async (name) => {
    const url = new URL(folder, globalThis.location?.href);
    url.pathname = `${url.pathname.replace(/\/$/, "")}/${name}`;
    const response = await fetch(url);
    if (response.status === 404) return undefined;
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    return response.arrayBuffer();
  };
}
