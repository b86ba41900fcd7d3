// The bundles hold parts of these packages, so their licences ship beside them.
import { readFileSync, writeFileSync } from "node:fs";

const files = { "@noble/hashes": "LICENSE", valibot: "LICENSE.md" };
const texts = Object.entries(files).map(([name, file]) => `${name}\n\n${readFileSync(`node_modules/${name}/${file}`)}`);
writeFileSync("dist/THIRD-PARTY-LICENSES.txt", texts.join("\n\n"));
