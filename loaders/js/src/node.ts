// The package as Node imports it: the same, with files.

import { overHttp } from "./artifact.js";
import { disk, inFolder } from "./disk.js";
import { loadFrom, type Source } from "./loading.js";
import type { Options, Trainer } from "./trainer.js";
import type { ReadFile } from "./types.js";

export * from "./index.js";

const filesAt = (place: string | URL): ReadFile => (/^https?:/.test(String(place)) ? overHttp(place) : inFolder(place));

export function load(source: Source, options: Options = {}): Promise<Trainer> {
  return loadFrom(source, options, filesAt, disk);
}
