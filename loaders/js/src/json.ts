// Reading JSON from a file that may be damaged.
import * as v from "valibot";

export const Count = v.pipe(v.number(), v.integer(), v.minValue(0));
export const Dims = v.pipe(v.array(v.pipe(Count, v.safeInteger())), v.maxLength(64));

export const PlainObject = v.custom<Record<string, unknown>>(
  (input) => Object(input) === input && !Array.isArray(input),
  "Expected an object",
);

/** An object as a Map, since its keys are users' names. valibot's own records drop some, such as "prototype". */
export function mapOf<Schema extends v.GenericSchema>(values: Schema) {
  const entries = v.transform((input: Record<string, unknown>) => new Map(Object.entries(input)));
  return v.pipe(
    PlainObject,
    entries,
    v.map(v.string(), values) as v.GenericSchema<Map<string, unknown>, Map<string, v.InferOutput<Schema>>>,
  );
}

export function checked<Schema extends v.GenericSchema>(schema: Schema, input: unknown): v.InferOutput<Schema> {
  const { success, output, issues } = v.safeParse(schema, input, { abortEarly: true });
  if (!success) throw new Error(`${issues[0].message} at ${v.getDotPath(issues[0]) ?? "the top"}`);
  return output;
}

export const parseJson = (bytes: Uint8Array): unknown => JSON.parse(new TextDecoder().decode(bytes));
