// What a call gives back.
import type { Tree } from "./manifest.js";
import type { Tensor } from "./tensor.js";

/** What the model returned: a tensor, or arrays and objects of them. Its structure is known only at run time. */
// biome-ignore lint/suspicious/noExplicitAny: callers know their own model's structure
export type Outputs = any;

export interface Result {
  /** From before the update. It is null after `flush`, and for your own step if that returns none. */
  loss: number | null;
  /** After a step it is null, unless the artifact was built with `outputs=True` or by `build_step`. */
  outputs: Outputs;
  /** From before clipping. It is null without `clip_grad_norm`, and in the middle of an accumulation. */
  gradNorm: number | null;
  /** Whether the optimizer took a step. */
  updated: boolean;
  /** Whether `skip_nonfinite` left the batch out. */
  skipped: boolean;
}

/** @internal A model's outputs by role, and then by key. */
export class Returned {
  private readonly roles = new Map<string, Map<string, Tensor>>();

  add(role: string, key: string, tensor: Tensor): void {
    this.roles.set(role, this.withRole(role).set(key, tensor));
  }

  withRole(role: string): Map<string, Tensor> {
    return this.roles.get(role) ?? new Map();
  }

  number(role: string, key: string): number | null {
    const tensor = this.withRole(role).get(key);
    return tensor ? Number(tensor.data[0]) : null;
  }

  private filled(tree: Tree): Outputs {
    if (tree.is === "tensor") return this.withRole("output").get(tree.key);
    if (tree.is === "sequence") return tree.items.map((item) => this.filled(item));
    if (tree.is === "fixed") return tree.value;
    return Object.fromEntries([...tree.fields].map(([name, field]) => [name, this.filled(field)]));
  }

  result(outputs: Tree | null): Result {
    const skipped = Boolean(this.number("metric", "skipped"));
    const updated = Boolean(this.number("metric", "updated") ?? (this.roles.has("state") && !skipped));
    const gradNorm = updated || skipped ? this.number("metric", "grad_norm") : null;
    return { loss: this.number("loss", "loss"), outputs: outputs && this.filled(outputs), gradNorm, updated, skipped };
  }
}
