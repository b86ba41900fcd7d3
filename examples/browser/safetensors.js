// Reading and writing safetensors files, as maps from a name to { dtype, shape, data }.

export const ARRAYS = {
  float32: Float32Array, float64: Float64Array, int64: BigInt64Array, int32: Int32Array, uint8: Uint8Array, bool: Uint8Array,
};
const CODES = { float32: "F32", float64: "F64", int64: "I64", int32: "I32", uint8: "U8", bool: "BOOL" };

export function read(buffer) {
  const start = 8 + Number(new DataView(buffer).getBigUint64(0, true));
  const { __metadata__, ...entries } = JSON.parse(new TextDecoder().decode(buffer.slice(8, start)));
  return new Map(Object.entries(entries).map(([name, { dtype: code, shape, data_offsets: [from, to] }]) => {
    const dtype = Object.keys(CODES).find((key) => CODES[key] === code);
    return [name, { dtype, shape, data: new ARRAYS[dtype](buffer.slice(start + from, start + to)) }];
  }));
}

export function write(tensors, metadata) {
  const header = { __metadata__: metadata };
  let end = 0;
  for (const [name, { dtype, shape, data }] of tensors) {
    header[name] = { dtype: CODES[dtype], shape, data_offsets: [end, (end += data.byteLength)] };
  }
  const text = new TextEncoder().encode(JSON.stringify(header));
  return new Blob([new BigUint64Array([BigInt(text.length)]), text, ...[...tensors.values()].map(({ data }) => data)]);
}
