// Trains away from the page, which therefore stays responsive. A checkpoint in the browser's cache outlasts a reload.
import { batches, EPOCHS, score } from "./digits.js";
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import { load, readTensors } from "./node_modules/trainexport/dist/index.js";

const SAVED = "checkpoint";
let trainer, data, heldOut, store, history;

async function download(name) {
  const response = await fetch(`data/${name}.safetensors`);
  if (!response.ok) throw new Error(`Cannot fetch ${response.url} (${response.status}).`);
  return readTensors(await response.arrayBuffer());
}

const commands = {
  async open() {
    store = await caches.open("digits");
    await trainer?.release();
    [trainer, data, heldOut] = await Promise.all([load("data/digits", { ort }), download("train"), download("test")]);
    const saved = await store.match(SAVED);
    if (saved) history = await trainer.loadCheckpoint(await saved.arrayBuffer());
    else history = { losses: [], scores: [await score(trainer, heldOut)] };
    return { status: saved ? `Resumed at step ${trainer.updates}.` : "Ready." };
  },

  async train() {
    do {
      for (const batch of batches(data)) history.losses.push((await trainer.step(batch)).loss);
      history.scores.push(await score(trainer, heldOut));
      await store.put(SAVED, new Response(await trainer.saveCheckpoint({ notes: history })));
      postMessage({ history, status: `Training: epoch ${history.scores.length - 1}.`, isBusy: true });
    } while ((history.scores.length - 1) % EPOCHS !== 0);
    return { status: "Done." };
  },

  async forget() {
    await store.delete(SAVED);
    return commands.open();
  },

  save: async () => ({ status: "Saved.", file: await trainer.saveCheckpoint() }),
};

self.onmessage = async ({ data: command }) => {
  const answer = await commands[command]().catch((error) => ({ status: `Failed: ${error.message}` }));
  postMessage({ history, ...answer });
};
