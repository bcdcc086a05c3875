// Zod types are used through the Standard Schema interfaces, so the package needs no Zod of its own.

import { SchemaError } from "./errors.js";

/** `T` is the type of the value, and `Input` that of the JSON, before any transform or default. */
export type Schema<T = unknown, Input = T> = StandardSchema<T, Input> | JsonSchema;

export type JsonSchema = { readonly [keyword: string]: unknown; readonly "~standard"?: never };

interface StandardSchema<T, Input> {
  readonly "~standard": {
    readonly types?: { readonly input: Input; readonly output: T };
    readonly validate: (value: unknown) => Result<T> | Promise<Result<T>>;
    readonly jsonSchema: { readonly input: (options: { target: "draft-2020-12" }) => Record<string, unknown> };
  };
}

type Result<T> = { readonly value: T; readonly issues?: undefined } | { readonly issues: readonly Issue[] };

interface Issue {
  readonly message: string;
  readonly path?: readonly (PropertyKey | { readonly key: PropertyKey })[];
}

export type Checked = { value: unknown; problem?: undefined } | { value?: undefined; problem: string };

export function toJsonSchema(schema: Schema): unknown {
  const standard = schema?.["~standard"];
  // Sent as JSON, an older type would pass for a schema that allows anything.
  if (!standard && typeof (schema as JsonSchema)?.parse !== "function") {
    JSON.stringify(schema, refuseCode);
    return schema;
  }
  if (!standard?.jsonSchema) throw new SchemaError("this type has no JSON Schema: use Zod 4.2 or newer, not zod/mini");
  try {
    return standard.jsonSchema.input({ target: "draft-2020-12" });
  } catch (error) {
    throw new SchemaError(`this type has no JSON Schema: ${(error as Error).message}`);
  }
}

/** As JSON, a type inside a plain object would lose its rules, and the value its check. */
function refuseCode(key: string, value: unknown): unknown {
  if (typeof value !== "function" && typeof (value as JsonSchema)?.parse !== "function") return value;
  const place = key ? `its "${key}"` : "it";
  throw new SchemaError(`a schema is one Zod type, such as z.object({…}), or all JSON, but ${place} is not JSON`);
}

/** Runs what the server cannot: a type's refinements and transforms. */
export async function check(schema: Schema | undefined, json: unknown): Promise<Checked> {
  const result = (await schema?.["~standard"]?.validate(json)) ?? { value: json };
  return result.issues ? { problem: result.issues.map(describe).join("; ") } : { value: result.value };
}

function describe({ message, path = [] }: Issue): string {
  const steps = path.map((step) => String(typeof step === "object" ? step.key : step));
  return steps.length ? `/${steps.join("/")}: ${message}` : message;
}
