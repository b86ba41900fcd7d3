// A checkpoint: one safetensors file with the state that training changes, and a header in its metadata.

import { sha256 } from "@noble/hashes/sha2.js";
import { bytesToHex, utf8ToBytes } from "@noble/hashes/utils.js";
import * as v from "valibot";
import { ArtifactError, firstLine, InputError } from "./errors.js";
import { Count, checked, PlainObject } from "./json.js";
import type { Manifest } from "./manifest.js";
import { expectTensors, parseFile, serialize, type TensorFile } from "./safetensors.js";
import type { Tensor } from "./tensor.js";
import type { Notes } from "./types.js";

/** Of the header, in the file's metadata. */
const KEY = "trainexport";
const FORMAT = "trainexport-checkpoint";
const VERSION = 1;
/** The file's digest is taken while the header's own field for it holds this. */
const UNSEALED = "0".repeat(64);

const Header = v.object({
  format: v.literal(FORMAT),
  version: Count,
  artifact: v.string(),
  sha256: v.string(),
  notes: v.optional(PlainObject, {}),
});

function find(bytes: Uint8Array, text: string, from: number): number {
  const wanted = utf8ToBytes(text);
  return bytes.findIndex((_, at) => at >= from && wanted.every((byte, offset) => bytes[at + offset] === byte));
}

const placeOf = (digest: string, start: Uint8Array): number => find(start, digest, find(start, "sha256", 0));

function unsealedDigest(file: Uint8Array, at: number): string {
  const parts = [file.subarray(0, at), utf8ToBytes(UNSEALED), file.subarray(at + UNSEALED.length)];
  return bytesToHex(parts.reduce((hash, part) => hash.update(part), sha256.create()).digest());
}

/** A copy of a caller's notes. */
export function checkedNotes(notes: unknown): Notes {
  try {
    return checked(PlainObject, JSON.parse(JSON.stringify(notes)));
  } catch (cause) {
    throw new InputError(`Expected the notes to be an object that JSON can hold: ${firstLine(cause)}.`, { cause });
  }
}

export function writeCheckpoint(
  manifest: Manifest,
  tensors: Map<string, Tensor>,
  notes: Notes,
): Uint8Array<ArrayBuffer> {
  const header = { format: FORMAT, version: VERSION, artifact: manifest.id, sha256: UNSEALED, notes };
  const file = serialize(tensors, { [KEY]: JSON.stringify(header) });
  const at = placeOf(UNSEALED, file);
  file.set(utf8ToBytes(unsealedDigest(file, at)), at);
  return file;
}

function readHeader(path: string, { metadata }: TensorFile): v.InferOutput<typeof Header> {
  const text = metadata.get(KEY);
  if (text === undefined) {
    throw new ArtifactError(`${path} is not a checkpoint. If it holds plain weights, use loadStateDict.`);
  }
  let version: number;
  try {
    const json = JSON.parse(text);
    version = checked(Count, json.version);
    if (version <= VERSION) return checked(Header, json);
  } catch (cause) {
    throw new ArtifactError(`${path} has a damaged header (${firstLine(cause)}).`, { cause });
  }
  throw new ArtifactError(`${path} has format version ${version}, which is newer. Upgrade trainexport.`);
}

/** Throws ArtifactError unless it is whole, and belongs to this artifact. The tensors share the file's memory. */
export function readCheckpoint(
  path: string,
  bytes: Uint8Array,
  manifest: Manifest,
): { tensors: Map<string, Tensor>; notes: Notes } {
  const file = parseFile(path, bytes);
  const { artifact, sha256: digest, notes } = readHeader(path, file);
  const at = placeOf(digest, file.header);
  if (at < 0 || unsealedDigest(bytes, at) !== digest) {
    throw new ArtifactError(`${path} does not match its own checksum, so it was altered or damaged.`);
  }
  if (artifact !== manifest.id) {
    throw new ArtifactError(
      `${path} is a checkpoint of another artifact (id ${artifact.slice(0, 12)}, not ${manifest.id.slice(0, 12)}). ` +
        "If that was an earlier build of the same model, take its weights with `trainexport weights`, " +
        "and pass those to loadStateDict.",
    );
  }
  // A frozen weight is there if it was replaced.
  const expected = [...manifest.state].filter(
    ([key, { changes, keys }]) => changes || (keys.length && file.tensors.has(key)),
  );
  expectTensors(path, file, new Map(expected));
  return { tensors: file.tensors, notes };
}
