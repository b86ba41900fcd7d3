// The values of a frozen matrix that is stored in fewer bits.
import { type Packed, partKey } from "./manifest.js";
import { countOf, type Tensor, zeros } from "./tensor.js";

const float = new Float32Array(1);
const floatBits = new Uint32Array(float.buffer);

function fromFloat16(bits: number): number {
  const [exponent, fraction] = [(bits >> 10) & 31, bits & 1023];
  let size = exponent === 0 ? fraction * 2 ** -24 : (fraction + 1024) * 2 ** (exponent - 25);
  if (exponent === 31) size = fraction ? Number.NaN : Number.POSITIVE_INFINITY;
  return bits & 0x8000 ? -size : size;
}

function roundToEven(value: number): number {
  return value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value);
}

function toFloat16(value: number): number {
  if (Number.isNaN(value)) return 0x7e00;
  float[0] = value;
  const [sign, size] = [(floatBits[0] >>> 16) & 0x8000, Math.abs(value)];
  if (size >= 65520) return sign | 0x7c00;
  const exponent = Math.max(((floatBits[0] >>> 23) & 255) - 127, -14);
  // The leading bit of the digits adds one to the exponent's field, and so does a rounding that carries.
  return sign | (((exponent + 14) << 10) + roundToEven(size * 2 ** (10 - exponent)));
}

function fromBfloat16(bits: number): number {
  floatBits[0] = bits << 16;
  return float[0];
}

function toBfloat16(value: number): number {
  float[0] = value;
  return Number.isNaN(value) ? 0x7fc0 : roundToEven(floatBits[0] / 2 ** 16);
}

function read({ type, data }: Tensor, at: number): number {
  const element = Number(data[at]);
  if (type === "float16") return fromFloat16(element);
  return type === "bfloat16" ? fromBfloat16(element) : Math.fround(element);
}

function write({ type, data }: Tensor, at: number, value: number): void {
  if (type === "float16") data[at] = toFloat16(value);
  else data[at] = type === "bfloat16" ? toBfloat16(value) : value;
}

/** The manifest's reader has checked that the parts are there, and fit. The arithmetic is float32's. */
export function unpack(key: string, packed: Packed, weights: Map<string, Tensor>): Tensor {
  const [codes, scales, minimums] = ["codes", "scales", "minimums"].map(
    (name) => weights.get(partKey(key, name)) as Tensor,
  );
  const values = zeros({ type: packed.type, dims: [...packed.dims] });
  if (packed.bits === 16) {
    for (let at = 0; at < values.data.length; at++) write(values, at, read(codes, at));
    return values;
  }
  const [rows, rowBytes] = codes.dims;
  const [columns, groups] = [countOf(packed.dims.slice(1)), scales.dims[1]];
  const groupSize = (rowBytes * 8) / packed.bits / groups;
  for (let row = 0; row < rows; row++) {
    for (let group = 0; group < groups; group++) {
      const [scale, minimum] = [read(scales, row * groups + group), read(minimums, row * groups + group)];
      for (let column = group * groupSize; column < Math.min((group + 1) * groupSize, columns); column++) {
        // With 4 bits, the low halves of the bytes hold the first half of a row, and the high halves the rest.
        let code = Number(codes.data[row * rowBytes + (column % rowBytes)]);
        if (packed.bits === 4) code = column < rowBytes ? code & 15 : code >> 4;
        write(values, row * columns + column, Math.fround(Math.fround(code * scale) + minimum));
      }
    }
  }
  return values;
}
