// Types of the public interface that several modules share. They name nothing of the bundled packages.

export type Bytes = Uint8Array | ArrayBuffer;

/** Gives a file by its path in the artifact, or nothing if there is none. The trainer keeps the bytes. */
export type ReadFile = (name: string) => Promise<Bytes | undefined> | Bytes | undefined;

/** Whatever a caller saves with a checkpoint. */
export type Notes = Record<string, unknown>;
