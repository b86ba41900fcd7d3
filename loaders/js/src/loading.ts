import { openArtifact, overHttp } from "./artifact.js";
import { InputError, kindOf } from "./errors.js";
import { type Disk, type Options, Trainer } from "./trainer.js";
import type { ReadFile } from "./types.js";

/** The URL of an artifact's folder, its path under Node, or a function that gives its files. */
export type Source = string | URL | ReadFile;

/** `filesAt` gives the files of the folder at a path or a URL. */
export async function loadFrom(
  source: Source,
  options: Options,
  filesAt: (place: string | URL) => ReadFile = overHttp,
  disk?: Disk,
): Promise<Trainer> {
  const isPlace = typeof source === "string" || source instanceof URL;
  if (!isPlace && typeof source !== "function") {
    throw new InputError(`Expected the URL or path of an artifact, and found ${kindOf(source)}.`);
  }
  const artifact = await (isPlace ? openArtifact(String(source), filesAt(source)) : openArtifact("artifact", source));
  return new Trainer(artifact, options.ort ?? (await import("onnxruntime-web")), options, disk);
}
