import { InvalidRequest } from "./errors.js";
import { readChunks, readJson, request } from "./http.js";
import { Stream } from "./stream.js";
/** A client of one `rabbet serve`. It keeps no history, so calls may run side by side. */
export class Rabbet {
    baseUrl;
    #apiKey;
    #model;
    constructor({ baseUrl = "http://127.0.0.1:8000/v1", apiKey, model, ...unknown } = {}) {
        for (const name of Object.keys(unknown)) {
            throw new InvalidRequest(`there is no option ${name}: give baseUrl, apiKey or model`, name);
        }
        this.baseUrl = absolute(baseUrl);
        this.#apiKey = apiKey;
        this.#model = model;
    }
    /** A value that fits the schema. */
    async value(prompt, schema, options = {}) {
        return (await this.send(prompt, { ...options, schema })).value;
    }
    send(prompt, options = {}) {
        return this.stream(prompt, options).reply();
    }
    stream(prompt, options = {}) {
        const asGiven = Array.isArray(prompt) ? [...prompt] : prompt; // the caller's list may grow before it is sent
        return new Stream(this.chunks.bind(this), asGiven, { ...options, model: options.model ?? this.#model });
    }
    async models(signal) {
        const response = await request(`${this.baseUrl}/models`, this.#apiKey, { signal });
        return (await readJson(response, signal)).data;
    }
    /** The chunks of a chat completion, for a whole body of the caller's own, which asks to `stream`. It may be JSON. */
    async *chunks(body, signal) {
        const init = { method: "POST", body: typeof body === "string" ? body : JSON.stringify(body), signal };
        yield* readChunks(await request(`${this.baseUrl}/chat/completions`, this.#apiKey, init), signal);
    }
}
/** The message that answers a call. A result that is not a string is sent as JSON. */
export function toolResult(call, result) {
    const content = typeof result === "string" ? result : JSON.stringify(result ?? null);
    return { role: "tool", tool_call_id: call.id, content };
}
/** In a page, the URL may be relative. */
function absolute(baseUrl) {
    const page = globalThis.location;
    try {
        const url = new URL(baseUrl, page && page.protocol.startsWith("http") ? page.origin + page.pathname : undefined);
        if (/^https?:$/.test(url.protocol) && !url.username && !url.search)
            return url.href.replace(/\/+$/, "");
    }
    catch { } // and it gets the same message
    throw new InvalidRequest("baseUrl must be like http://127.0.0.1:8000/v1, with no user or query", "baseUrl");
}
