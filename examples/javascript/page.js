const worker = new Worker("worker.js", { type: "module" });
const element = (id) => document.getElementById(id);
const buttons = document.querySelectorAll("button");

function draw({ losses, scores }) {
  const steps = Math.max(losses.length, 675);
  const height = (loss) => 10 + 37.5 * (1 - Math.log10(Math.min(Math.max(loss, 1e-5), 10)));
  const point = (step, loss) => `${50 + (665 * step) / steps},${height(loss)}`;
  element("training").setAttribute("points", losses.map((loss, step) => point(step, loss)).join(" "));
  element("held-out").setAttribute("points", scores.map(({ step, loss }) => point(step, loss)).join(" "));
  const { step, loss, accuracy } = scores.at(-1);
  element("score").textContent = `Step ${step}: held-out loss ${loss.toFixed(3)}, accuracy ${accuracy}`;
}

function show({ status, history, file, isBusy = false }) {
  element("status").textContent = status;
  for (const button of buttons) button.disabled = isBusy;
  if (history) draw(history);
  if (file) {
    const href = URL.createObjectURL(new Blob([file]));
    Object.assign(document.createElement("a"), { href, download: "digits.checkpoint.safetensors" }).click();
  }
}

worker.onmessage = ({ data }) => show(data);
worker.onerror = () => show({ status: "Failed: the worker did not start. Has `npm install` run here?", isBusy: true });
for (const button of buttons) {
  button.onclick = () => {
    show({ status: "Working…", isBusy: true });
    worker.postMessage(button.id);
  };
}
worker.postMessage("open");
