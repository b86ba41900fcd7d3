/** The base class of every error that trainexport throws on purpose. */
export class TrainexportError extends Error {
  constructor(message: string, options?: ErrorOptions) {
    super(message.replace(/\p{Cc}/gu, "?"), options); // names from files stay text in a terminal
  }
}

/** An artifact or checkpoint is missing or damaged, or cannot do what was asked. */
export class ArtifactError extends TrainexportError {
  override name = "ArtifactError";
}

/** A batch or an argument is not what the artifact takes. No state has changed. */
export class InputError extends TrainexportError {
  override name = "InputError";
}

export function damaged(file: string, problem: string): ArtifactError {
  return new ArtifactError(`${file}: ${problem}. Copy or build the artifact again.`);
}

/** For the readers of files. Their callers know which file it is, and make an ArtifactError of it. */
export function ensure(holds: unknown, problem: string): asserts holds {
  if (!holds) throw new Error(problem);
}

/** The first few names, quoted, and how many more there are. */
export function some(names: readonly string[], limit = 5): string {
  const shown = names.slice(0, limit).map((name) => `'${name}'`);
  return shown.join(", ") + (names.length > limit ? ` and ${names.length - limit} more` : "");
}

/** The part of a library's error that is fit to quote in one of ours. */
export function firstLine(error: unknown): string {
  return (error instanceof Error ? error.message : String(error)).split("\n")[0].slice(0, 400);
}

/** What an error calls a caller's value. */
export function kindOf(value: unknown): string {
  if (typeof value === "string") return `'${value}'`;
  if (Object(value) !== value) return String(value);
  const name = Object.prototype.toString.call(value).slice("[object ".length, -1);
  return `${/^[AEIO]/.test(name) ? "an" : "a"} ${name}`;
}
