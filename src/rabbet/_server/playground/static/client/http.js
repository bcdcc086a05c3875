// Requests, and the server-sent events of their replies.
import { ConnectionFailed, readError, ServerError, Unauthorized } from "./errors.js";
export async function request(url, apiKey, init) {
    if (apiKey && /[^ -~]/.test(apiKey))
        throw new Unauthorized("An API key holds only ASCII characters.");
    const headers = { "Content-Type": "application/json", ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
    const response = await fetch(url, { ...init, headers }).catch((cause) => {
        init.signal?.throwIfAborted();
        // A browser hides from a page that its origin was refused.
        const [page, { host, origin }] = [globalThis.location?.origin, new URL(url)];
        const cors = page && page !== origin ? `, with --allow-origin ${page}` : "";
        throw new ConnectionFailed(`The server cannot be reached at ${host}. Is it running${cors}?`, { cause });
    });
    if (response.ok)
        return response;
    const body = await response.json().catch(() => undefined); // a proxy's error need not be JSON
    init.signal?.throwIfAborted();
    throw readError(body?.error, response);
}
/** Leaving the loop closes the connection. */
export async function* readChunks(response, signal) {
    if (!response.headers.get("Content-Type")?.startsWith("text/event-stream")) {
        await response.body?.cancel();
        throw new ServerError("The server's answer is not a stream of events. Is the base URL right?");
    }
    for await (const line of readLines(response, signal)) {
        if (!line.startsWith("data:"))
            continue;
        const data = line.slice("data:".length).trim();
        if (data === "[DONE]")
            return;
        const chunk = parse(data);
        if (chunk.error)
            throw readError(chunk.error);
        yield chunk;
    }
}
export async function readJson(response, signal) {
    return parse(await response.text().catch((cause) => brokeOff(signal, cause)));
}
/** The server says when it is done, so an end of the lines is an error. */
async function* readLines(response, signal) {
    const reader = response.body?.getReader() ?? brokeOff(signal);
    const decoder = new TextDecoder();
    try {
        for (let rest = "";;) {
            const { value } = await reader.read().catch((cause) => brokeOff(signal, cause));
            const lines = decoder.decode(value ?? brokeOff(signal), { stream: true }).split("\n");
            lines[0] = rest + lines[0];
            rest = lines.pop();
            yield* lines;
        }
    }
    finally {
        await reader.cancel().catch(() => { }); // it refuses if the connection has already failed
    }
}
function brokeOff(signal, cause) {
    signal?.throwIfAborted();
    throw new ConnectionFailed("The connection closed before the reply was finished.", { cause });
}
function parse(text) {
    try {
        return JSON.parse(text);
    }
    catch (cause) {
        throw new ServerError("The server's answer is not JSON. Is the base URL right?", { cause });
    }
}
