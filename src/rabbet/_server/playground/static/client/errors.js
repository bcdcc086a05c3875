/** Everything that the client throws on purpose, but for a signal's own reason. */
export class RabbetError extends Error {
    name = "RabbetError";
    /** The HTTP status, unless the error came inside a stream or from the client. */
    status;
}
/** A message or an option makes no sense. */
export class InvalidRequest extends RabbetError {
    field;
    name = "InvalidRequest";
    constructor(message, field) {
        super(message);
        this.field = field;
    }
}
/** A schema is malformed or cannot be enforced. `path` is a JSON Pointer into it. */
export class SchemaError extends RabbetError {
    path;
    field;
    name = "SchemaError";
    constructor(message, path = "", field) {
        super(message);
        this.path = path;
        this.field = field;
    }
}
/** A reply has no valid value. `text` is what the model wrote. */
export class InvalidOutput extends RabbetError {
    text;
    name = "InvalidOutput";
    constructor(message, text) {
        super(message);
        this.text = text;
    }
}
/** The prompt leaves no room for a reply. */
export class ContextOverflow extends RabbetError {
    name = "ContextOverflow";
}
/** The key is missing or wrong, or the server does not answer to this host. */
export class Unauthorized extends RabbetError {
    name = "Unauthorized";
}
/** The server has several models, and none of this name. */
export class ModelNotFound extends RabbetError {
    name = "ModelNotFound";
}
/** The server has no room for the request now. `retryAfter` is in seconds. */
export class Busy extends RabbetError {
    retryAfter;
    name = "Busy";
    constructor(message, retryAfter) {
        super(message);
        this.retryAfter = retryAfter;
    }
}
/** The server failed, or something else answered in its place. */
export class ServerError extends RabbetError {
    name = "ServerError";
}
/** The server cannot be reached, or a reply broke off. */
export class ConnectionFailed extends RabbetError {
    name = "ConnectionFailed";
}
/** An error inside a stream has no response of its own. */
export function readError(details, response) {
    return Object.assign(classify(details ?? {}, response), { status: response?.status });
}
function classify(details, response) {
    const { code, type, path, text = "" } = details;
    const [status, field] = [response?.status ?? 0, details.param ?? undefined];
    const message = details.message ?? `The server answered with status ${status}.`;
    const wait = Number(response?.headers.get("Retry-After")) || undefined;
    if (code === "invalid_schema")
        return new SchemaError(message, path, field);
    if (code === "invalid_output")
        return new InvalidOutput(message, text);
    if (code === "context_length_exceeded")
        return new ContextOverflow(message);
    if (code === "model_not_found")
        return new ModelNotFound(message);
    if (status === 401 || status === 403)
        return new Unauthorized(message);
    if (status === 429 || status === 503 || type === "rate_limit_error")
        return new Busy(message, wait);
    if (status >= 500 || type === "server_error" || !details.message)
        return new ServerError(message);
    return new InvalidRequest(message, field);
}
