// What no conformance script can do. $CONFORMANCE is the folder of those scripts.
import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { cpSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";
import { pathToFileURL } from "node:url";
import * as ort from "onnxruntime-node";
import { ArtifactError, InputError, load, readTensors, writeTensors } from "trainexport";

const scripts = process.env.CONFORMANCE;
const artifact = join(scripts, "images/artifact");
const scratch = mkdtempSync(join(tmpdir(), "trainexport-"));
after(() => rmSync(scratch, { recursive: true }));

const batch = () => ({
  input: { data: Float32Array.from({ length: 100 }, (_, at) => Math.sin(at * at)), dims: [4, 1, 5, 5] },
  target: { data: BigInt64Array.of(0n, 1n, 2n, 3n), dims: [4] },
});
const refused = (promise, message, name = "InputError") => assert.rejects(promise, { name, message });

test("calls take turns, and keep their own copy of a batch", async () => {
  const [patient, hasty] = [await load(artifact, { ort }), await load(artifact, { ort })];
  const pending = [];
  for (let step = 0; step < 5; step++) {
    await patient.step(batch());
    const reused = batch();
    pending.push(hasty.step(reused));
    reused.input.data.fill(Number.NaN);
    if (step === 2) patient.lr = hasty.lr = 0.5;
  }
  assert.deepEqual(await hasty.saveCheckpoint(), await patient.saveCheckpoint());
  await Promise.all([...pending, hasty.release()]);
  await refused(hasty.step(batch()), /released/);
});

test("a batch may hold ONNX Runtime's tensors, and nothing that is not a whole tensor", async () => {
  const trainer = await load(pathToFileURL(artifact), { ort });
  const { input, target } = batch();
  const wrapped = { input: new ort.Tensor(input.data, input.dims), target: new ort.Tensor(target.data, target.dims) };
  assert.equal((await trainer.evaluate(wrapped)).loss, (await trainer.evaluate(batch())).loss);
  await refused(trainer.step([input, target]), /the batch to be an object/);
  await refused(trainer.step({ input: input.data, target }), /'input' to be a tensor, as in/);
  await refused(
    trainer.step({ input, target: { data: [0, 1, 2, 3], dims: [4] } }),
    /'target'.*BigInt64Array.*an Array/,
  );
  await refused(trainer.step({ input, target: { ...target, type: "float64" } }), /'target'.*'float64'/);
  await refused(trainer.step({ input: { ...input, dims: [5, 1, 5, 5] }, target }), /125 elements.*found 100/);
  await refused(trainer.step({ input: { ...input, dims: [-1, 1, 5, 5] }, target }), /the dims \[-1, 1, 5, 5\]/);
  await refused(trainer.stateDict(true), /\{ trainable \}/);
  assert.throws(() => writeTensors({ mask: { type: "bool", data: Uint8Array.of(255), dims: [1] } }), /0 and 1/);
  await refused(trainer.call("\x1b[2J"), /'\?\[2J'/);
  assert.throws(() => Object.assign(trainer, { lr: "0.1" }), InputError);
  assert.throws(() => Object.assign(trainer.lr, [0.1]), TypeError);
});

test("a seed is an integer, or comes from the system", async () => {
  const seedOf = async (seed) =>
    readTensors(await (await load(artifact, { ort, seed })).saveCheckpoint())["random/seed"].data[0];
  assert.deepEqual([await seedOf(undefined), await seedOf(5), await seedOf(2n ** 64n - 1n)], [0n, 5n, -1n]);
  assert.notEqual(await seedOf(null), await seedOf(null));
  await refused(seedOf(0.5), /the seed/);
});

test("weights and checkpoints share no memory with the trainer", async () => {
  const trainer = await load(artifact, { ort });
  const [before, weights] = [await trainer.saveCheckpoint(), readTensors(writeTensors(await trainer.stateDict()))];
  const file = Buffer.from(before);
  await trainer.loadCheckpoint(file);
  await trainer.loadStateDict(weights);
  for (const { data } of [weights["4.bias"], (await trainer.stateDict())["4.weight"], { data: file }]) data.fill(9);
  assert.deepEqual(await trainer.saveCheckpoint(), before);
});

test("a save replaces its file whole or not at all", async () => {
  cpSync(artifact, join(scratch, "copy"), { recursive: true });
  const trainer = await load(join(scratch, "copy"), { ort });
  const path = join(scratch, "runs/run");
  await trainer.saveCheckpoint({ path, notes: { epoch: 1 } });
  const script = `import { load } from "trainexport"; process.on("SIGXFSZ", () => {});
    await (await load(process.argv[1])).saveCheckpoint({ path: process.argv[2], notes: { epoch: 2 } });`;
  const command = [
    'ulimit -f 1; exec "$@"',
    "sh",
    process.execPath,
    "--input-type=module",
    "-e",
    script,
    artifact,
    path,
  ];
  assert.match(String(spawnSync("sh", ["-c", ...command]).stderr), /What was there before is unchanged/);
  assert.deepEqual(await trainer.loadCheckpoint(path), { epoch: 1 });
  writeFileSync(join(scratch, "runs/.run.partial-99999999-left"), "");
  await trainer.saveCheckpoint({ path });
  assert.deepEqual(readdirSync(join(scratch, "runs")), ["run"]);
  await refused(trainer.saveCheckpoint(path), /\{ path, notes \}/);
  await refused(trainer.saveCheckpoint({ path: scratch }), /is a folder/);
  await refused(trainer.saveCheckpoint({ path: join(scratch, "copy/weights.safetensors") }), /part of an artifact/);
  await refused(trainer.saveCheckpoint({ notes: { count: 1n } }), /JSON can hold/);
  await refused(trainer.loadCheckpoint(join(scratch, "absent")), /does not exist/, "ArtifactError");
  await refused(load(join(scratch, "absent")), /does not exist/, "ArtifactError");
});

function seeded(seed) {
  return (below) => {
    seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0;
    return Math.floor((seed / 2 ** 32) * below);
  };
}

function placesIn(json) {
  return Object(json) === json ? Object.keys(json).flatMap((key) => [[json, key], ...placesIn(json[key])]) : [];
}

const ownError = (error) => assert.ok(error instanceof ArtifactError || error instanceof InputError, error);

test("a manifest with any one value changed gives one of our errors, or a trainer", async () => {
  const values = [undefined, null, -1, 0, 1, 0.5, 2 ** 40, 1e300, "", "x", "state", "../x", true, [], [[]], {}];
  const [pick, folder] = [seeded(1), join(scripts, "text/artifact")];
  const text = readFileSync(join(folder, "manifest.json"), "utf8");
  let opened = 0;
  for (let attempt = 0; attempt < 1000; attempt++) {
    const manifest = JSON.parse(text);
    const places = placesIn(manifest);
    const [owner, key] = places[pick(places.length)];
    owner[key] = values[pick(values.length)];
    const read = (name) =>
      name === "manifest.json" ? Buffer.from(JSON.stringify(manifest)) : readFileSync(join(folder, name));
    const use = async (trainer) => {
      await trainer.loadStateDict(await trainer.stateDict());
      await trainer.loadCheckpoint(await trainer.saveCheckpoint());
      opened++;
    };
    await load(read, { ort }).then(use).catch(ownError);
  }
  assert.ok(opened > 100 && opened < 900);
});

test("a checkpoint with any one byte changed, or cut anywhere, is refused", async () => {
  const [pick, trainer] = [seeded(2), await load(artifact, { ort })];
  const whole = await trainer.saveCheckpoint();
  for (let attempt = 0; attempt < 2000; attempt++) {
    const altered = whole.slice();
    altered[pick(whole.length)] ^= 1 + pick(255);
    await assert.rejects(
      trainer.loadCheckpoint(attempt % 4 ? altered : whole.subarray(0, pick(whole.length))),
      ArtifactError,
    );
  }
  assert.deepEqual(await trainer.saveCheckpoint(), whole);
});
