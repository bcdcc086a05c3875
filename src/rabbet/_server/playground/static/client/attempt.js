// One attempt at a reply, from its first delta to its checked value.
import { InvalidOutput } from "./errors.js";
import { check } from "./schema.js";
export class Attempt {
    /** Why the caller's own types refuse what the server accepted. */
    refusal;
    #options;
    #text = "";
    #channels = new Map();
    #written = [];
    #ending = {};
    #calls = [];
    #value = { problem: "no schema was given, so the reply has no value" };
    constructor(options) {
        this.#options = options;
    }
    *take(choice) {
        const { content, reasoning_content: reasoning, channels, tool_calls: calls = [] } = choice.delta;
        if (choice.finish_reason)
            this.#ending = choice;
        for (const [channel, text] of Object.entries({ reasoning, ...channels })) {
            if (!text)
                continue;
            this.#channels.set(channel, (this.#channels.get(channel) ?? "") + text);
            yield { type: "channel", channel, text };
        }
        for (const { index, id = "", function: piece } of calls) {
            this.#written[index] ??= { id, type: "function", function: { name: piece.name ?? "", arguments: "" } };
            this.#written[index].function.arguments += piece.arguments;
        }
        if (content) {
            this.#text += content;
            yield { type: "text", text: content };
        }
    }
    async validate() {
        const { schema, tools } = this.#options;
        for (const { id, function: { name, arguments: text } } of this.#written) {
            const json = parse(text);
            if (json.problem)
                continue; // it was cut off
            const { value, problem } = await check(tools?.[name]?.parameters, json.value);
            if (problem === undefined)
                this.#calls.push({ id, name, arguments: value });
            else
                this.refusal ??= new InvalidOutput(`the call to ${name} is invalid: ${problem}`, text);
        }
        if (schema === undefined)
            return;
        const json = this.#json();
        this.#value = json.problem ? json : await check(schema, json.value);
        if (!json.problem && this.#value.problem !== undefined) {
            this.refusal = new InvalidOutput(this.#value.problem, this.#text);
        }
    }
    #json() {
        const { problem, finish_reason: reason, closed } = this.#ending;
        if (problem)
            return { problem };
        if (this.#written.length)
            return { problem: "the reply calls a tool, so it has no value" };
        if (reason === "length" && !closed)
            return { problem: "the reply ran out of tokens, so it has no value" };
        return parse(this.#text);
    }
    /** What shows the model this attempt and its refusal, in the words of the server's own retries. */
    correction(reason) {
        const because = `because ${reason.replace(/\.$/, "")}.`;
        const again = `That was refused, ${because} Answer again, with the corrected answer alone.`;
        const content = `Error: the call was not run, ${because} Make it again.`;
        const results = this.#written.map(({ id }) => ({ role: "tool", tool_call_id: id, content }));
        return [this.#message(this.#written), ...(results.length ? results : [{ role: "user", content: again }])];
    }
    reply(usage) {
        const { finish_reason: reason, problem, closed = [], overruled = [], relaxed = [], sources = {} } = this.#ending;
        const added = this.#options.system ? 1 : 0;
        const inPrompt = Object.entries(sources).map(([path, each]) => [path, { ...each, message: each.message - added }]);
        const reply = {
            text: this.#text,
            channels: Object.fromEntries(this.#channels),
            toolCalls: this.#calls,
            finishReason: reason,
            usage,
            problem: problem ?? this.refusal?.message,
            closed,
            overruled,
            relaxed,
            sources: Object.fromEntries(inPrompt),
            message: this.#message(this.#written.filter(({ id }) => this.#calls.some((call) => call.id === id))),
        };
        // Not enumerable, so that any reply can be copied or turned into JSON.
        return Object.defineProperty(reply, "value", { get: () => this.#valueOrThrow() });
    }
    #valueOrThrow() {
        if (this.#value.problem !== undefined)
            throw new InvalidOutput(this.#value.problem, this.#text);
        return this.#value.value;
    }
    #message(calls) {
        const { reasoning, ...channels } = Object.fromEntries(this.#channels);
        return {
            role: "assistant",
            content: this.#text,
            ...(reasoning && { reasoning_content: reasoning }),
            ...(Object.keys(channels).length && { channels }),
            ...(calls.length && { tool_calls: calls }),
        };
    }
}
function parse(text) {
    try {
        return { value: JSON.parse(text) };
    }
    catch {
        return { problem: "the reply is not JSON" };
    }
}
