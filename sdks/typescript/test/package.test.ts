// What the shared cases leave out: the types, Zod's habits, and mistakes that only JavaScript lets through.
// `SERVER` is a real one, whose script tests/clients/test_typescript.py keeps in the order of these tests.

import assert from "node:assert/strict";
import { test } from "node:test";
import { InvalidOutput, InvalidRequest, JsonScanner, type Message, Rabbet, SchemaError, toolResult } from "rabbet";
import { z } from "zod";
import * as mini from "zod/mini";

const client = new Rabbet({ baseUrl: `${process.env.SERVER}/` });

type Same<A, B> = (<T>() => T extends A ? 1 : 2) extends <T>() => T extends B ? 1 : 2 ? true : false;
const hasType =
  <Expected>() =>
  <Actual>(_: Actual, ...proof: Same<Actual, Expected> extends true ? [] : [never]) => proof;

test("a value has its type's output, and a partial one its input", async () => {
  const on = z.iso.date().transform((day) => new Date(day));
  const Trip = z.object({ by: z.enum(["rail", "air"]), on, seats: z.int().default(1) });
  const stream = client.stream("By rail on 2 May 2031.", { schema: Trip, system: "Be brief." });
  for await (const partial of stream.partials()) {
    hasType<string | undefined>()(partial.by);
    hasType<string | undefined>()(partial.on);
  }
  const { value, sources } = await stream.reply();
  hasType<{ by: "rail" | "air"; on: Date; seats: number }>()(value);
  assert.deepEqual(value, { by: "rail", on: new Date("2031-05-02"), seats: 1 });
  assert.deepEqual(sources["/by"], { message: 0, start: 3, end: 7 });
});

test("a JSON Schema's value has the type that the caller names", async () => {
  const value = await client.value<number[]>("Count.", { type: "array", items: { type: "integer" } });
  hasType<number[]>()(value);
  assert.deepEqual(value, [1, 2]);
  // @ts-expect-error: a Zod type cannot be given another type
  () => client.value<number>("Count.", z.string());
  async () => hasType<string>()(await client.value("Count.", z.string()));
  async () => hasType<unknown>()(await client.value("Count.", { type: "string" }));
});

test("partial values never change, share their finished parts, and take any key", async () => {
  const partials: any[] = [];
  const stream = client.stream("Anything.", { schema: { type: "object" } });
  for await (const partial of stream.partials()) partials.push(partial);
  assert.deepEqual(partials[0], {});
  assert.deepEqual(Object.keys(partials.at(-1)), ["__proto__", "b"]);
  assert.equal(partials.at(-1).__proto__, partials.at(-2).__proto__);
  assert.equal(partials.at(-1).a, undefined);
});

test("a call's name tells its type, and a call that the type refuses is made again", async () => {
  const port = z.string().refine(async (name) => name !== "Paris", "is not by the sea");
  const tools = { tide: { parameters: z.object({ port }) }, wait: { parameters: z.object({ hours: z.int() }) } };
  const reply = await client.send("The tide?", { tools });
  const [call] = reply.toolCalls;
  if (call.name === "tide") hasType<{ port: string }>()(call.arguments);
  else hasType<{ hours: number }>()(call.arguments);
  assert.deepEqual(reply.toolCalls, [{ id: call.id, name: "tide", arguments: { port: "Brest" } }]);
  assert.deepEqual(toolResult(call, { m: 4 }), { role: "tool", tool_call_id: call.id, content: '{"m":4}' });
  assert.throws(() => reply.value, InvalidOutput);
  assert.equal(JSON.parse(JSON.stringify(reply)).finishReason, "tool_calls");
});

test("a signal's own reason is thrown, also by the reply", async () => {
  const [controller, reason] = [new AbortController(), new Error("enough")];
  const stream = client.stream("Talk.", { signal: controller.signal });
  let events = 0;
  await assert.rejects(async () => {
    for await (const _ of stream) controller.abort(++events && reason);
  }, reason);
  assert.equal(events, 1);
  await assert.rejects(stream.reply(), reason);
  await assert.rejects(client.send("Talk.", { signal: controller.signal }), reason);
});

test("a prompt is sent as it was when it was given", async () => {
  const messages: Message[] = [{ role: "user", content: "Count." }];
  const stream = client.stream(messages, { schema: { type: "array", items: z.toJSONSchema(z.int()) } });
  messages.push({ role: "assistant", content: "…" });
  assert.deepEqual((await stream.reply()).value, [3]);
});

test("a server that turns busy inside a stream is Busy", async (context) => {
  const event = 'data: {"error": {"message": "No room.", "type": "rate_limit_error"}}\n\n';
  const headers = { "Content-Type": "text/event-stream" };
  context.mock.method(globalThis, "fetch", async () => new Response(event, { headers }));
  await assert.rejects(client.send("Hi."), { name: "Busy" });
});

test("it lists the models", async () => {
  assert.deepEqual((await client.models()).map(({ id }) => id), ["fake"]);
});

test("a mistake is refused, and not ignored", async () => {
  const mistakes: [any, any, string][] = [
    ["Hi.", { max_tokens: 5 }, "max_tokens"],
    ["Hi.", { maxTokens: NaN }, "max_tokens"],
    ["Hi.", { extra: { n: 2 } }, "n"],
    ["Hi.", { tools: [{ name: "tide" }] }, "tools"],
    ["Hi.", { tools: { tide: { inputSchema: z.object({}) } } }, "tools"],
    [undefined, {}, "messages"],
    [[{ role: "assistant", content: "{" }], { schema: z.object({}) }, "messages"],
  ];
  for (const [prompt, options, field] of mistakes) {
    await assert.rejects(client.send(prompt, options), { name: "InvalidRequest", field });
  }
  const mixed = [{ name: z.string() }, { schema: z.object({}) }, { type: "array", items: z.string().min(3) }];
  for (const schema of [z.date(), mini.string(), { parse() {} }, String, ...mixed]) {
    await assert.rejects(client.value("Hi.", schema as any), SchemaError);
  }
  for (const options of [{ baseURL: "/v1" }, { baseUrl: "localhost:8000" }, { baseUrl: "/v1" }]) {
    assert.throws(() => new Rabbet(options as any), InvalidRequest);
  }
});

test("the scanner keeps what it cannot read", () => {
  const cutShort = { '{"na': "na", "[1, 2": "2", '"a\\u00': "\\u00", "36": "" };
  const notJson = { '"a\\x41"': '\\x41"', "No, sorry": "No, sorry", "{} or": "or" };
  for (const [text, rest] of Object.entries({ ...cutShort, ...notJson })) {
    const scanner = new JsonScanner();
    for (const character of text) scanner.feed(character);
    scanner.end();
    assert.equal(scanner.rest, rest);
  }
});
