// Does a job of the shared cases, in Node or in a browser. sdks/cases/README.md describes jobs and outcomes.

import { type Message, type Options, Rabbet, RabbetError, type Reply, toolResult } from "rabbet";
import { z } from "zod";

const Contact = z.object({ name: z.string(), age: z.int(), city: z.string() });
const Adult = Contact.refine(({ age }) => age >= 18, "must be an adult");

type Json = Record<string, any>;

export function outcomeOf(job: Json, signal: AbortSignal): Promise<Json> {
  const client = new Rabbet({ baseUrl: job.url, apiKey: job.api_key });
  return ask(client, job, [{ role: "user", content: job.prompt }], { ...optionsOf(job), signal });
}

function optionsOf({ schema, type, check, tools, channels, options = {} }: Json): Options {
  const { tool_choice: choice, max_retries, use_grammar, max_tokens, ...same } = options;
  const tool = ({ name, description, parameters }: Json) => [name, { description, parameters: JSON.parse(parameters) }];
  return {
    ...same,
    schema: check ? Adult : type ? Contact : schema && JSON.parse(schema),
    tools: tools && Object.fromEntries(tools.map(tool)),
    toolChoice: tools?.some(({ name }: Json) => name === choice) ? { name: choice } : choice,
    channels,
    maxRetries: max_retries,
    useGrammar: use_grammar,
    maxTokens: max_tokens,
  };
}

async function ask(client: Rabbet, job: Json, messages: Message[], options: Options): Promise<Json> {
  const outcome: Json = {};
  const prompt = messages.length > 1 ? messages : job.prompt;
  try {
    if (job.call === "value") return { value: await client.value(prompt, options.schema!, options) };
    const stream = job.call === "stream" && client.stream(prompt, options);
    if (stream) {
      outcome.events = [];
      for await (const event of stream) {
        outcome.events.push(event.type === "toolCall" ? { ...event.call, type: "tool_call" } : event);
        if (event.type === "text" && job.cancel === "leave") break;
      }
    }
    const reply = await (stream ? stream.reply() : client.send(prompt, options));
    outcome.reply = report(reply);
    if (job.schema && !job.tools) outcome.value = reply.value;
    if (job.tool_results) {
      const results = reply.toolCalls.map((call, index) => toolResult(call, job.tool_results[index]));
      const history = [...messages, reply.message, ...results];
      outcome.then = await ask(client, { ...job, tool_results: null }, history, options);
    }
  } catch (error: any) {
    if (error.name === "AbortError") outcome.cancelled = true;
    else if (!(error instanceof RabbetError)) throw error;
    else {
      const { name, message, path, text, field, retryAfter }: Json = error;
      outcome.error = { kind: name, message, path, text, field, retry_after: retryAfter };
    }
  }
  return outcome;
}

function report({ text, channels, toolCalls, finishReason, problem, usage }: Reply): Json {
  const counts = { prompt_tokens: usage.promptTokens, completion_tokens: usage.completionTokens };
  return { text, channels, tool_calls: toolCalls, finish_reason: finishReason, problem, usage: counts };
}
