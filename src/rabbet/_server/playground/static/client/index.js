export { Rabbet, toolResult } from "./client.js";
export { Busy, ConnectionFailed, ContextOverflow, InvalidOutput, InvalidRequest, ModelNotFound, RabbetError, SchemaError, ServerError, Unauthorized, } from "./errors.js";
export { JsonScanner } from "./json.js";
