// Does the job of test_one_server.py with Vercel's AI SDK, and prints what came of it as JSON.    usage: PROVIDER JOB
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { embedMany, generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const job = JSON.parse(process.argv[3]);
const server = { baseURL: `${job.url}/v1`, apiKey: job.key };
const openai = createOpenAI(server);
const provider = { responses: openai, chat: openai.chat, anthropic: createAnthropic(server) }[process.argv[2]]!;
const settings = { model: provider(job.text), maxOutputTokens: job.limit, temperature: 0 };

const ports: string[] = [];
const tide = tool({
  description: "The height of the tide at a port.",
  inputSchema: z.object({ port: z.enum(["Brest", "Cork"]) }),
  execute: async ({ port }): Promise<string> => (ports.push(port), job.tide),
});
const loop = streamText({
  ...settings,
  prompt: job.question,
  tools: { tide },
  stopWhen: stepCountIs(job.choices.length),
  prepareStep: ({ stepNumber }) => {
    const choice = job.choices[stepNumber];
    return { toolChoice: choice === "tide" ? { type: "tool", toolName: choice } : choice };
  },
  onError: ({ error }) => {
    throw error;
  },
});
const pieces: string[] = [];
for await (const piece of loop.textStream) pieces.push(piece);

const schema = z.object({ name: z.string(), age: z.int() });
const typed = await generateText({ ...settings, prompt: job.person, output: Output.object({ schema }) });

const picture = { type: "file" as const, mediaType: "image/png", data: job.picture };
const messages = [{ role: "user" as const, content: [picture, { type: "text" as const, text: job.look }] }];
const seen = await generateText({ ...settings, model: provider(job.vision), messages });

const { embeddings } = await embedMany({ model: openai.embedding(job.embedding), values: job.sentences });
console.log(JSON.stringify({ ports, pieces, contact: typed.output, seen: seen.text, vectors: embeddings }));
