// Replays conformance scripts under Node: in-node.js RUNTIME SCRATCH SCRIPT_FOLDER...
import { mkdir, readFile, writeFile } from "node:fs/promises";
import { basename, join } from "node:path";
import * as trainexport from "trainexport";
import { replay } from "./replay.js";

const [runtime, scratch, ...folders] = process.argv.slice(2);
const options = runtime === "default" ? {} : { ort: await import(runtime) };
let total = 0;
for (const folder of folders) {
  const locate = (name) => join(folder, name);
  const { count, saved } = await replay(trainexport, { locate, read: (name) => readFile(locate(name)), options });
  await mkdir(join(scratch, basename(folder)), { recursive: true });
  for (const [name, bytes] of Object.entries(saved)) await writeFile(join(scratch, basename(folder), name), bytes);
  total += count;
}
console.log(total);
