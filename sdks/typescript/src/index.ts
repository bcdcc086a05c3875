export { Rabbet, toolResult } from "./client.js";
export {
  Busy,
  ConnectionFailed,
  ContextOverflow,
  InvalidOutput,
  InvalidRequest,
  ModelNotFound,
  RabbetError,
  SchemaError,
  ServerError,
  Unauthorized,
} from "./errors.js";
export { JsonScanner, type Token } from "./json.js";
export type { JsonSchema, Schema } from "./schema.js";
export type { Stream } from "./stream.js";
export type * from "./types.js";
