// Uses the `openai` package in one way, and prints what came of it as JSON.    usage: BASE_URL WAY
import OpenAI from "openai";
import { zodFunction, zodResponseFormat, zodResponsesFunction, zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";

const [baseURL, way] = process.argv.slice(2);
const client = new OpenAI({ baseURL, apiKey: "none" });

const Contact = z.object({ name: z.string(), age: z.int(), city: z.string().nullable() });
const Port = z.object({ port: z.string() });
const tides: Record<string, string> = { Brest: "4 m", Cork: "3 m" };

const model = "any";
const messages = [{ role: "user" as const, content: "Ada Moreau, 36, has just moved to Lyon." }];
const chat = { model, messages, response_format: zodResponseFormat(Contact, "contact") };
const responses = { model, input: messages, text: { format: zodTextFormat(Contact, "contact") } };

const ways: Record<string, () => Promise<unknown>> = {
  async chatParse() {
    return (await client.chat.completions.parse(chat)).choices[0].message.parsed;
  },

  async chatStream() {
    let text = "";
    const stream = client.chat.completions.stream(chat).on("content.delta", ({ delta }) => (text += delta));
    return { value: (await stream.finalChatCompletion()).choices[0].message.parsed, text };
  },

  async chatTools() {
    const tools = [zodFunction({ name: "tide", parameters: Port, function: ({ port }) => tides[port] })];
    return client.chat.completions.runTools({ model, messages, tools, stream: true }).finalContent();
  },

  async responsesParse() {
    return (await client.responses.parse(responses)).output_parsed;
  },

  async responsesStream() {
    let text = "";
    const stream = client.responses.stream(responses).on("response.output_text.delta", ({ delta }) => (text += delta));
    return { value: (await stream.finalResponse()).output_parsed, text };
  },

  async responsesTools() {
    const tools = [zodResponsesFunction({ name: "tide", parameters: Port })];
    const { output } = await client.responses.stream({ model, input: messages, tools }).finalResponse();
    const calls = output.filter((item) => item.type === "function_call");
    const results = calls.map(({ call_id, parsed_arguments }) => ({
      type: "function_call_output" as const,
      call_id,
      output: tides[parsed_arguments.port],
    }));
    return (await client.responses.create({ model, input: [...messages, ...calls, ...results], tools })).output_text;
  },
};

console.log(JSON.stringify(await ways[way]()));
