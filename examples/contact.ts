// Streams a contact from `rabbet serve`, with the `openai` package and Zod.
//     npm install && npx tsc && node build/examples/contact.js http://127.0.0.1:8000/v1
import OpenAI from "openai";
import { zodResponseFormat } from "openai/helpers/zod";
import { z } from "zod";

const Contact = z.object({ name: z.string(), age: z.int(), city: z.string() });

interface RabbetOptions {
  fallback: "retry" | "prompt_only" | "raw";
  max_retries: number;
}

const baseURL = process.argv[2];
if (!baseURL) {
  console.error("usage: contact BASE_URL");
  process.exit(2);
}

// The package sends fields that it does not know as they are.
const options: RabbetOptions = { fallback: "retry", max_retries: 2 };
const stream = new OpenAI({ baseURL, apiKey: "none" }).chat.completions.stream({
  model: "any",
  messages: [{ role: "user", content: "Ada Moreau, 36, has just moved to Lyon." }],
  response_format: zodResponseFormat(Contact, "contact"),
  ...options,
});
stream.on("content.delta", ({ delta }) => process.stdout.write(delta));

const contact = (await stream.finalChatCompletion()).choices[0].message.parsed!;
console.log(`\n${contact.name} is ${contact.age} and lives in ${contact.city}.`);
