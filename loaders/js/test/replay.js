// Replays a conformance script, under Node or in a browser.
//
// `place` has `locate(name)` and `read(name)` for the files beside the script, and the `options` to load with.
// It gives the number of calls, and the checkpoints that they saved.
export async function replay({ load, readTensors }, place) {
  const { calls } = JSON.parse(new TextDecoder().decode(await place.read("script.json")));
  const stored = readTensors(await place.read("tensors.safetensors"));
  const saved = {};
  let trainer;

  const actions = {
    async load({ artifact, seed }) {
      const loaded = await load(place.locate(artifact), { ...place.options, seed });
      await trainer?.release();
      trainer = loaded;
    },
    step: async (_, tensors) => described(await trainer.step(tensors)),
    evaluate: async (_, tensors) => described(await trainer.evaluate(tensors)),
    flush: async () => described(await trainer.flush()),
    predict: async (_, tensors) => numbered(await trainer.predict(tensors)),
    call: async ({ method }, tensors) => numbered(await trainer.call(method, tensors)),
    gradients: async (_, tensors) => ({ tensors: await trainer.gradients(tensors) }),
    progress: () => ({ updates: trainer.updates, lr: [trainer.lr].flat() }),
    set_lr({ lr }) {
      trainer.lr = lr.length === 1 ? lr[0] : lr;
    },
    reset_optimizer: () => trainer.resetOptimizer(),
    state_dict: async ({ trainable }) => ({ tensors: await trainer.stateDict({ trainable }) }),
    load_state_dict: ({ strict }, tensors) => trainer.loadStateDict(tensors, { strict }),
    async save_checkpoint({ file, notes }) {
      saved[file] = await trainer.saveCheckpoint({ notes });
    },
    load_checkpoint: async ({ file, own }) => ({
      notes: await trainer.loadCheckpoint(own ? saved[file] : await place.read(file)),
    }),
  };

  async function play(call) {
    const tensors = Object.fromEntries(Object.entries(call.tensors).map(([name, key]) => [name, stored[key]]));
    const before = call.refusal && String(await trainer?.saveCheckpoint());
    let found;
    try {
      found = await actions[call.call](call, tensors);
    } catch (error) {
      expect(
        error.name === call.refusal?.error && call.refusal.says.every((words) => error.message.includes(words)),
        error,
      );
      return expect(String(await trainer?.saveCheckpoint()) === before, "the refusal changed the state");
    }
    expect(!call.refusal, "it was not refused");
    compare(found, call.gives, stored, call.tolerance);
  }

  for (const call of calls) {
    await play(call).catch((cause) => {
      throw new Error(`At ${JSON.stringify(call)}: ${cause.message}`, { cause });
    });
  }
  await trainer?.release();
  return { count: calls.length, saved };
}

function expect(holds, problem) {
  if (!holds) throw new Error(String(problem));
}

function flattened(outputs) {
  if (Object(outputs) !== outputs) return [];
  return ArrayBuffer.isView(outputs.data) ? [outputs] : Object.values(outputs).flatMap(flattened);
}

const numbered = (outputs) => ({ tensors: { ...flattened(outputs) } });

function described(result) {
  if (result === null) return { updated: false };
  const finite = (number) => (Number.isFinite(number) ? number : null);
  return { ...result, loss: finite(result.loss), grad_norm: finite(result.gradNorm), ...numbered(result.outputs) };
}

function expectClose(found, expected, tolerance, name) {
  const largest = [...expected].reduce((most, each) => Math.max(most, Math.abs(Number(each))), 0);
  const isClose = (each, at) => found[at] !== null && Math.abs(Number(found[at]) - Number(each)) <= tolerance * largest;
  expect(found.length === expected.length && expected.every(isClose), `${name} is ${found}, and not ${expected}`);
}

function expectSame(found, expected, tolerance, name) {
  const asReals = ({ type, dims }) => (type === "complex64" ? `float32 ${[...dims, 2]}` : `${type} ${dims}`);
  expect(asReals(found) === asReals(expected), `${name} is ${asReals(found)}`);
  expectClose(found.data, expected.data, /32|64/.test(found.type) ? tolerance : 0, name);
}

function compare(found, gives, stored, tolerance) {
  for (const [name, expected] of Object.entries(gives)) {
    if (name === "tensors") {
      const names = Object.keys(found.tensors).sort();
      expect(String(names) === String(Object.keys(expected).sort()), `it gave the tensors ${names}`);
      for (const key of names) expectSame(found.tensors[key], stored[expected[key]], tolerance, key);
    } else if (["loss", "grad_norm", "lr"].includes(name) && expected !== null) {
      expectClose([found[name]].flat(), [expected].flat(), tolerance, name);
    } else {
      expect(JSON.stringify(found[name]) === JSON.stringify(expected), `${name} is ${JSON.stringify(found[name])}`);
    }
  }
}
