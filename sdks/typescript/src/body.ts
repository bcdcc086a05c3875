// The body of a request, from the caller's options.

import { InvalidRequest } from "./errors.js";
import { type Schema, toJsonSchema } from "./schema.js";
import type { Message, Options, Prompt, Tools } from "./types.js";

export type Body = Record<string, unknown> & { messages: readonly Message[] };

export function writeBody(prompt: Prompt, options: Options): Body {
  const { model, system, schema, tools, toolChoice, channels, fallback, maxRetries, useGrammar, ...others } = options;
  const { maxTokens, temperature, seed, stop, extra = {}, signal: _, ...unknown } = others;
  for (const name of Object.keys(unknown)) {
    throw new InvalidRequest(`there is no option ${name}: other fields of the request go in extra`, name);
  }
  const body = {
    model,
    messages: writeMessages(prompt, options),
    response_format: schema === undefined ? undefined : writeFormat(schema),
    tools: tools && writeTools(tools),
    tool_choice: typeof toolChoice === "object" ? { type: "function", function: toolChoice } : toolChoice,
    channels: channels?.map(({ inPrompt, ...channel }) => ({ ...channel, in_prompt: inPrompt })),
    fallback,
    max_retries: maxRetries,
    use_grammar: useGrammar,
    max_tokens: maxTokens,
    temperature,
    seed,
    stop,
    n: undefined, // a reply is one choice
    stream: true,
    stream_options: { include_usage: true, include_retries: true },
  };
  for (const name of Object.keys(extra)) {
    if (Object.hasOwn(body, name)) throw new InvalidRequest(`extra cannot hold ${name}, which the client sets`, name);
  }
  for (const [name, value] of Object.entries({ ...body, ...extra })) {
    // JSON would turn it into null, which asks for the default.
    if (typeof value === "number" && !Number.isFinite(value)) throw new InvalidRequest(`${name} is ${value}`, name);
  }
  return { ...body, ...extra };
}

function writeMessages(prompt: Prompt, { system, schema }: Options): Message[] {
  const messages: readonly Message[] = typeof prompt === "string" ? [{ role: "user", content: prompt }] : prompt;
  if (!Array.isArray(messages)) throw new InvalidRequest("a prompt is a string or a list of messages", "messages");
  if (schema !== undefined && messages.at(-1)?.role === "assistant") {
    throw new InvalidRequest("under a schema, the last message cannot be the assistant's", "messages");
  }
  return system ? [{ role: "system", content: system }, ...messages] : messages;
}

function writeFormat(schema: Schema) {
  return { type: "json_schema", json_schema: { name: "reply", schema: toJsonSchema(schema) } };
}

function writeTools(tools: Tools) {
  if (Array.isArray(tools)) throw new InvalidRequest("tools is an object, with each tool under its name", "tools");
  return Object.entries(tools).map(([name, { description, parameters, ...unknown }]) => {
    for (const key of Object.keys(unknown)) {
      throw new InvalidRequest(`the tool ${name} cannot have ${key}: give description and parameters`, "tools");
    }
    return { type: "function", function: { name, description, parameters: toJsonSchema(parameters) } };
  });
}
