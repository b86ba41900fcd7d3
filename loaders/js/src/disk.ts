// Node's files. Replacing one leaves the old one or the new one, whole, after a kill at any moment.
import { existsSync, statSync } from "node:fs";
import { mkdir, open, readdir, readFile, realpath, rename, rm, writeFile } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { ArtifactError, firstLine, InputError } from "./errors.js";
import { MANIFEST, WEIGHTS } from "./manifest.js";
import type { Disk } from "./trainer.js";
import type { ReadFile } from "./types.js";

const pathOf = (place: string | URL): string =>
  String(place).startsWith("file:") ? fileURLToPath(place) : String(place);
const statusOf = (path: string) => statSync(path, { throwIfNoEntry: false });

export function inFolder(place: string | URL): ReadFile {
  return (name) => {
    const folder = pathOf(place);
    const remedy = "Expected the folder that `trainexport build` wrote.";
    if (!statusOf(folder)) throw new ArtifactError(`${folder} does not exist. ${remedy}`);
    if (statusOf(folder)?.isFile()) {
      throw new ArtifactError(`${folder} is a file. ${remedy} If it is a zip of one, unpack it first.`);
    }
    return statusOf(join(folder, name))?.isFile() ? readFile(join(folder, name)) : undefined;
  };
}

function isRunning(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch (error) {
    return (error as NodeJS.ErrnoException).code !== "ESRCH";
  }
}

/** The name of a partial file has its writer's process id after the prefix. */
async function removeAbandoned(folder: string, prefix: string): Promise<void> {
  for (const name of await readdir(folder)) {
    const writer = name.startsWith(prefix) ? Number.parseInt(name.slice(prefix.length), 10) : 0;
    if (writer > 0 && !isRunning(writer)) await rm(join(folder, name), { recursive: true });
  }
}

async function syncFolder(folder: string): Promise<void> {
  const listing = await open(folder);
  await listing.sync().finally(() => listing.close());
}

async function replaceFile(path: string, bytes: Uint8Array): Promise<void> {
  const [folder, prefix] = [dirname(path), `.${basename(path).slice(0, 50)}.partial-`];
  const partial = join(folder, `${prefix}${process.pid}-${crypto.randomUUID()}`);
  await mkdir(folder, { recursive: true });
  await removeAbandoned(folder, prefix).catch(() => {}); // a folder may take files and yet not be listed
  try {
    await writeFile(partial, bytes, { flush: true });
    await rename(partial, path);
  } finally {
    await rm(partial, { force: true });
  }
  await syncFolder(folder).catch(() => {}); // many file systems refuse this, and the file is whole without it
}

export const disk: Disk = {
  async read(place) {
    const path = pathOf(place);
    try {
      if (statusOf(path)?.isFile()) return await readFile(path);
    } catch (cause) {
      throw new ArtifactError(`Cannot read ${path}: ${firstLine(cause)}.`, { cause });
    }
    throw new ArtifactError(`${path} does not exist or is not a file.`);
  },

  async replace(place, bytes) {
    const path = pathOf(place);
    if (existsSync(path) && statSync(path).isDirectory()) {
      throw new InputError(`Expected the path of a file to write, and ${path} is a folder.`);
    }
    if ([MANIFEST, WEIGHTS].includes(basename(path)) && existsSync(join(dirname(path), MANIFEST))) {
      throw new InputError(`${path} is part of an artifact, which writing there would destroy. Choose another path.`);
    }
    try {
      await replaceFile(existsSync(path) ? await realpath(path) : path, bytes);
    } catch (cause) {
      throw new ArtifactError(`Cannot write ${path}: ${firstLine(cause)}. What was there before is unchanged.`, {
        cause,
      });
    }
  },
};
