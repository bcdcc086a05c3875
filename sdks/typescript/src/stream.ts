import { Attempt } from "./attempt.js";
import { type Body, writeBody } from "./body.js";
import { PartialParser } from "./json.js";
import type { Chunk, Options, PartialValue, Prompt, Reply, StreamEvent, Tools, Usage } from "./types.js";

type Post = (body: Body, signal?: AbortSignal) => AsyncIterable<Chunk>;

const MAX_RETRIES = 3; // the server's default

/** A reply's events, for one `for await`. Work starts with the first read, and stops if the loop is left. */
export class Stream<T = unknown, Input = T, Offered extends Tools = Tools> {
  #events: AsyncGenerator<StreamEvent, void>;
  #reply?: unknown;
  #failure: unknown = new DOMException("The stream was left before its end, so it has no reply.", "AbortError");
  #wantsPartials = true;

  constructor(post: Post, prompt: Prompt, options: Options) {
    this.#events = this.#run(attempts(post, prompt, options, (reply) => (this.#reply = reply)), options);
  }

  [Symbol.asyncIterator](): AsyncGenerator<StreamEvent<Input, Offered>, void> {
    return this.#events as AsyncGenerator<StreamEvent<Input, Offered>, void>;
  }

  /** Only the partial values. After a retry they start again. */
  async *partials(): AsyncGenerator<PartialValue<Input>, void> {
    for await (const event of this) if (event.type === "partial") yield event.value;
  }

  /** The whole reply. It waits for the events that have not been read, and drops them. */
  async reply(): Promise<Reply<T, Offered>> {
    this.#wantsPartials = false;
    for await (const _ of this);
    if (!this.#reply) throw this.#failure;
    return this.#reply as Reply<T, Offered>;
  }

  /** Adds the partial values. After an abort, no event that had already arrived gets through. */
  async *#run(events: AsyncIterable<StreamEvent>, { schema, signal }: Options): AsyncGenerator<StreamEvent, void> {
    let parser = new PartialParser();
    try {
      for await (const event of events) {
        signal?.throwIfAborted();
        yield event;
        signal?.throwIfAborted();
        if (event.type === "retry") parser = new PartialParser();
        if (event.type === "text" && schema !== undefined && this.#wantsPartials && parser.feed(event.text)) {
          yield { type: "partial", value: parser.value };
        }
      }
    } catch (error) {
      throw (this.#failure = error);
    }
  }
}

/** The server retries what it refuses within a request. What only the caller's types refuse takes a new request. */
async function* attempts(
  post: Post,
  prompt: Prompt,
  options: Options,
  accept: (reply: Reply) => void,
): AsyncGenerator<StreamEvent, void> {
  const { fallback = "retry", maxRetries = MAX_RETRIES, signal } = options;
  const usage = { promptTokens: 0, cachedTokens: 0, completionTokens: 0, reasoningTokens: 0 };
  for (let body = writeBody(prompt, options), failures = 0; ; ) {
    let attempt = new Attempt(options);
    for await (const chunk of post(body, signal)) {
      addUsage(usage, chunk);
      for (const choice of chunk.choices) {
        if (choice.retry) {
          attempt = new Attempt(options);
          yield { type: "retry", attempt: ++failures, reason: choice.retry.reason };
        } else yield* attempt.take(choice);
      }
    }
    await attempt.validate();
    signal?.throwIfAborted();
    const { refusal } = attempt;
    if (!refusal || fallback === "raw") {
      const reply = attempt.reply(usage);
      accept(reply);
      for (const call of reply.toolCalls) yield { type: "toolCall", call };
      return;
    }
    if (fallback !== "retry" || failures >= maxRetries) throw refusal;
    yield { type: "retry", attempt: ++failures, reason: refusal.message };
    const messages = [...body.messages, ...attempt.correction(refusal.message)];
    body = { ...body, messages, max_retries: maxRetries - failures };
  }
}

function addUsage(total: Usage, { usage }: Chunk): void {
  if (!usage) return;
  total.promptTokens += usage.prompt_tokens;
  total.cachedTokens += usage.prompt_tokens_details.cached_tokens;
  total.completionTokens += usage.completion_tokens;
  total.reasoningTokens += usage.completion_tokens_details.reasoning_tokens;
}
