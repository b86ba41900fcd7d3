// Replays the conformance script at a URL, in a browser's worker. It answers with the result, or with the failure.
import * as trainexport from "../dist/index.js";
import * as ort from "../node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import { replay } from "./replay.js";

self.onmessage = async ({ data: folder }) => {
  const locate = (name) => `${folder}/${name}`;
  const read = async (name) => (await fetch(locate(name))).arrayBuffer();
  self.postMessage(
    await replay(trainexport, { locate, read, options: { ort } }).catch(({ stack }) => ({ failure: stack })),
  );
};
