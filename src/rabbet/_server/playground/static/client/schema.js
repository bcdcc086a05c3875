// Zod types are used through the Standard Schema interfaces, so the package needs no Zod of its own.
import { SchemaError } from "./errors.js";
export function toJsonSchema(schema) {
    const standard = schema?.["~standard"];
    // Sent as JSON, an older type would pass for a schema that allows anything.
    if (!standard && typeof schema?.parse !== "function") {
        JSON.stringify(schema, refuseCode);
        return schema;
    }
    if (!standard?.jsonSchema)
        throw new SchemaError("this type has no JSON Schema: use Zod 4.2 or newer, not zod/mini");
    try {
        return standard.jsonSchema.input({ target: "draft-2020-12" });
    }
    catch (error) {
        throw new SchemaError(`this type has no JSON Schema: ${error.message}`);
    }
}
/** As JSON, a type inside a plain object would lose its rules, and the value its check. */
function refuseCode(key, value) {
    if (typeof value !== "function" && typeof value?.parse !== "function")
        return value;
    const place = key ? `its "${key}"` : "it";
    throw new SchemaError(`a schema is one Zod type, such as z.object({…}), or all JSON, but ${place} is not JSON`);
}
/** Runs what the server cannot: a type's refinements and transforms. */
export async function check(schema, json) {
    const result = (await schema?.["~standard"]?.validate(json)) ?? { value: json };
    return result.issues ? { problem: result.issues.map(describe).join("; ") } : { value: result.value };
}
function describe({ message, path = [] }) {
    const steps = path.map((step) => String(typeof step === "object" ? step.key : step));
    return steps.length ? `/${steps.join("/")}: ${message}` : message;
}
