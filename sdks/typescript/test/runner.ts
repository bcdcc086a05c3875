// The runner of the shared cases in Node.

import { createInterface } from "node:readline";
import { outcomeOf } from "./outcome.js";

let running: AbortController | null = null;

for await (const line of createInterface({ input: process.stdin })) {
  if (running) {
    running.abort();
    continue;
  }
  running = new AbortController();
  outcomeOf(JSON.parse(line), running.signal).then((outcome) => {
    running = null;
    console.log(JSON.stringify(outcome));
  });
}
