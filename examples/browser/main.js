import * as safetensors from "./safetensors.js";
import { Trainer, download } from "./trainer.js";

const EPOCHS = 15, BATCH = 32;
const [train, save, status, curve] = ["train", "save", "status", "curve"].map((id) => document.getElementById(id));
const losses = [];

function rows({ dtype, shape, data }, chosen) {
  const width = data.length / shape[0], taken = new data.constructor(chosen.length * width);
  chosen.forEach((row, at) => taken.set(data.subarray(row * width, (row + 1) * width), at * width));
  return { dtype, shape: [chosen.length, ...shape.slice(1)], data: taken };
}

function shuffled(count, seed) {
  const order = [...Array(count).keys()];
  for (let last = count - 1; last > 0; last--) {
    seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0;
    const other = Math.floor((seed / 2 ** 32) * (last + 1));
    [order[last], order[other]] = [order[other], order[last]];
  }
  return order;
}

function draw(steps) {
  const height = (loss) => 10 + 37.5 * (1 - Math.log10(Math.min(Math.max(loss, 1e-5), 10)));
  curve.setAttribute("points", losses.map((loss, step) => `${50 + (665 * step) / steps},${height(loss)}`).join(" "));
  return new Promise((resume) => setTimeout(resume));
}

async function accuracy(trainer, data) {
  const { output } = await trainer.run("predict", { x: data.get("x") });
  const right = data.get("y").data.filter((label, row) => {
    const scores = output.data.subarray(row * 10, row * 10 + 10);
    return scores.indexOf(Math.max(...scores)) === Number(label);
  });
  return right.length / output.dims[0];
}

async function fit(trainer, data, heldOut) {
  const count = data.get("y").shape[0], steps = losses.length + EPOCHS * Math.ceil(count / BATCH);
  for (let epoch = 1; epoch <= EPOCHS; epoch++) {
    const order = shuffled(count, losses.length);
    for (let start = 0; start < count; start += BATCH) {
      const chosen = order.slice(start, start + BATCH);
      const { loss } = await trainer.run("step", { x: rows(data.get("x"), chosen), target: rows(data.get("y"), chosen) });
      if (losses.push(loss.data[0]) % 5 === 0) await draw(steps);
    }
    const percent = (100 * (await accuracy(trainer, heldOut))).toFixed(1);
    status.textContent = `${epoch < EPOCHS ? `Epoch ${epoch}` : "Done"}: step ${losses.length}, held-out accuracy ${percent}%`;
  }
}

async function busy(work) {
  train.disabled = save.disabled = true;
  try {
    await work();
    train.disabled = save.disabled = false;
  } catch (error) {
    status.textContent = `Failed: ${error.message}`;
  }
}

busy(async () => {
  const trainer = await Trainer.load("data/digits");
  const [data, heldOut] = await Promise.all(["train", "test"].map(async (name) => safetensors.read(await download(`data/${name}.safetensors`))));
  status.textContent = "Ready.";
  train.onclick = () => busy(() => fit(trainer, data, heldOut));
  save.onclick = () => busy(async () => {
    const href = URL.createObjectURL(await trainer.checkpoint());
    Object.assign(document.createElement("a"), { href, download: "digits.checkpoint.safetensors" }).click();
  });
});
