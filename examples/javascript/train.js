// Trains the digits under Node, and goes on from its checkpoint if there is one: node train.js FOLDER
// FOLDER is what `scripts/demo --backend onnx` leaves.
import { existsSync, readFileSync } from "node:fs";
import { load, readTensors } from "trainexport";
import { batches, EPOCHS, score } from "./digits.js";

const folder = process.argv[2] ?? "out/digits";
const [data, heldOut] = ["train", "test"].map((name) => readTensors(readFileSync(`${folder}/${name}.safetensors`)));
const path = `${folder}/node.safetensors`;

const trainer = await load(`${folder}/digits`);
if (existsSync(path)) await trainer.loadCheckpoint(path);
for (let epoch = 0; epoch < EPOCHS; epoch++) {
  for (const batch of batches(data)) await trainer.step(batch);
  await trainer.saveCheckpoint({ path });
  const { step, accuracy } = await score(trainer, heldOut);
  console.log(`Step ${step}: held-out accuracy ${accuracy}`);
}
