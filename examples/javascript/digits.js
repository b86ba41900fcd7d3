// The digits' batches and scores, for Node and for the page.

export const EPOCHS = 15;
const BATCH = 32;
const CLASSES = 10;

function rows({ data, dims }, start) {
  const count = Math.min(BATCH, dims[0] - start);
  const width = data.length / dims[0];
  return { data: data.subarray(start * width, (start + count) * width), dims: [count, ...dims.slice(1)] };
}

export function* batches({ x, y }) {
  for (let start = 0; start < x.dims[0]; start += BATCH) yield { x: rows(x, start), target: rows(y, start) };
}

export async function score(trainer, { x, y }) {
  const { loss } = await trainer.evaluate({ x, target: y });
  const { data } = await trainer.predict({ x });
  const right = y.data.filter((label, row) => {
    const scores = data.subarray(row * CLASSES, (row + 1) * CLASSES);
    return scores.indexOf(Math.max(...scores)) === Number(label);
  });
  return { step: trainer.updates, loss, accuracy: `${((100 * right.length) / x.dims[0]).toFixed(1)}%` };
}
