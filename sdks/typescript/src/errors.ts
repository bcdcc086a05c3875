/** Everything that the client throws on purpose, but for a signal's own reason. */
export class RabbetError extends Error {
  override name = "RabbetError";
  /** The HTTP status, unless the error came inside a stream or from the client. */
  status?: number;
}

/** A message or an option makes no sense. */
export class InvalidRequest extends RabbetError {
  override name = "InvalidRequest";
  constructor(message: string, readonly field?: string) {
    super(message);
  }
}

/** A schema is malformed or cannot be enforced. `path` is a JSON Pointer into it. */
export class SchemaError extends RabbetError {
  override name = "SchemaError";
  constructor(message: string, readonly path = "", readonly field?: string) {
    super(message);
  }
}

/** A reply has no valid value. `text` is what the model wrote. */
export class InvalidOutput extends RabbetError {
  override name = "InvalidOutput";
  constructor(message: string, readonly text: string) {
    super(message);
  }
}

/** The prompt leaves no room for a reply. */
export class ContextOverflow extends RabbetError {
  override name = "ContextOverflow";
}

/** The key is missing or wrong, or the server does not answer to this host. */
export class Unauthorized extends RabbetError {
  override name = "Unauthorized";
}

/** The server has several models, and none of this name. */
export class ModelNotFound extends RabbetError {
  override name = "ModelNotFound";
}

/** The server has no room for the request now. `retryAfter` is in seconds. */
export class Busy extends RabbetError {
  override name = "Busy";
  constructor(message: string, readonly retryAfter?: number) {
    super(message);
  }
}

/** The server failed, or something else answered in its place. */
export class ServerError extends RabbetError {
  override name = "ServerError";
}

/** The server cannot be reached, or a reply broke off. */
export class ConnectionFailed extends RabbetError {
  override name = "ConnectionFailed";
}

export interface ErrorDetails {
  message?: string;
  type?: string;
  code?: string | null;
  param?: string | null;
  path?: string;
  text?: string;
}

/** An error inside a stream has no response of its own. */
export function readError(details: ErrorDetails | undefined, response?: Response): RabbetError {
  return Object.assign(classify(details ?? {}, response), { status: response?.status });
}

function classify(details: ErrorDetails, response?: Response): RabbetError {
  const { code, type, path, text = "" } = details;
  const [status, field] = [response?.status ?? 0, details.param ?? undefined];
  const message = details.message ?? `The server answered with status ${status}.`;
  const wait = Number(response?.headers.get("Retry-After")) || undefined;
  if (code === "invalid_schema") return new SchemaError(message, path, field);
  if (code === "invalid_output") return new InvalidOutput(message, text);
  if (code === "context_length_exceeded") return new ContextOverflow(message);
  if (code === "model_not_found") return new ModelNotFound(message);
  if (status === 401 || status === 403) return new Unauthorized(message);
  if (status === 429 || status === 503 || type === "rate_limit_error") return new Busy(message, wait);
  if (status >= 500 || type === "server_error" || !details.message) return new ServerError(message);
  return new InvalidRequest(message, field);
}
