import type { Schema } from "./schema.js";

export interface ClientOptions {
  /** `http://127.0.0.1:8000/v1` by default. */
  baseUrl?: string;
  apiKey?: string;
  /** Needed only if the server has several. */
  model?: string;
}

export interface ModelCard {
  id: string;
  meta: { kind?: "chat" | "embedding" | "reranker"; context?: number | null; images?: boolean | null };
}

// Requests

export type Prompt = string | readonly Message[];

/** In OpenAI's shape. */
export interface Message {
  role: "system" | "developer" | "user" | "assistant" | "tool";
  content: string | readonly Part[];
  reasoning_content?: string;
  channels?: Record<string, string>;
  tool_calls?: readonly WrittenCall[];
  tool_call_id?: string;
}

/** An image's URL is a data URL. */
export type Part = { type: "text"; text: string } | { type: "image_url"; image_url: { url: string } };

export interface WrittenCall {
  id: string;
  type: "function";
  function: { name: string; arguments: string };
}

/** By name. */
export type Tools = Record<string, { description?: string; parameters: Schema }>;

/** A part of the reply that the model writes between two delimiters. */
export interface Channel {
  name: string;
  opener: string;
  closer: string;
  /** Whether later prompts show it to the model. */
  inPrompt?: boolean;
}

export interface Options<T = unknown, Input = T, Offered extends Tools = Tools> {
  model?: string;
  system?: string;
  schema?: Schema<T, Input>;
  tools?: Offered;
  toolChoice?: "auto" | "required" | "none" | { name: string };
  channels?: readonly Channel[];
  /** What to do after invalid output. `retry` by default. */
  fallback?: "retry" | "prompt_only" | "raw";
  /** How many more attempts `retry` makes, on the server and here together. 3 by default. */
  maxRetries?: number;
  useGrammar?: boolean;
  maxTokens?: number;
  temperature?: number;
  seed?: number;
  stop?: string | readonly string[];
  /** Other fields of the request, under the server's names. */
  extra?: Record<string, unknown>;
  /** Stops the server's work. The call then throws the signal's reason. */
  signal?: AbortSignal;
}

// Replies

/** Its `name` tells the type of its `arguments`. */
export type ToolCall<Offered extends Tools = Tools> = {
  [Name in keyof Offered & string]: { id: string; name: Name; arguments: Arguments<Offered[Name]["parameters"]> };
}[keyof Offered & string];

type Arguments<S> = S extends { "~standard": { types?: { output: infer T } } } ? T : Record<string, unknown>;

/** A value as far as it has been written. A string may be the beginning of one, also of an enum's. */
export type PartialValue<T> = T extends string
  ? string
  : T extends readonly (infer Item)[]
    ? readonly PartialValue<Item>[]
    : T extends object
      ? { readonly [Key in keyof T]?: PartialValue<T[Key]> }
      : T;

export type StreamEvent<Input = unknown, Offered extends Tools = Tools> =
  | { type: "text"; text: string }
  | { type: "channel"; channel: string; text: string }
  | { type: "partial"; value: PartialValue<Input> }
  | { type: "toolCall"; call: ToolCall<Offered> }
  /** The attempt with this number failed, and all events so far are void. */
  | { type: "retry"; attempt: number; reason: string };

export interface Usage {
  promptTokens: number;
  cachedTokens: number;
  completionTokens: number;
  reasoningTokens: number;
}

/** Where a string of the value stands in the prompt: an index into its messages, and offsets in code points. */
export interface Source {
  message: number;
  start: number;
  end: number;
}

export interface Reply<T = unknown, Offered extends Tools = Tools> {
  /** Throws `InvalidOutput` if the reply has none. */
  readonly value: T;
  text: string;
  /** By name. Reasoning is under `reasoning`. */
  channels: Record<string, string>;
  toolCalls: ToolCall<Offered>[];
  finishReason: "stop" | "length" | "tool_calls";
  /** Of all attempts together. */
  usage: Usage;
  /** Why the reply is invalid, if the fallback `raw` let it through. */
  problem?: string;
  /** The paths that `close_on_length` cut short or filled in. */
  closed: string[];
  /** The paths at which the schema overruled the model. */
  overruled: string[];
  /** The parts of tools' schemas that were not enforced. */
  relaxed: string[];
  /** By JSON Pointer. */
  sources: Record<string, Source>;
  /** For the history. */
  message: Message;
}

// The server's own shapes

export interface Chunk {
  choices: Choice[];
  usage?: {
    prompt_tokens: number;
    completion_tokens: number;
    prompt_tokens_details: { cached_tokens: number };
    completion_tokens_details: { reasoning_tokens: number };
  };
}

export interface Choice extends Partial<Pick<Reply, "problem" | "closed" | "overruled" | "relaxed" | "sources">> {
  delta: {
    content?: string;
    reasoning_content?: string;
    channels?: Record<string, string>;
    tool_calls?: { index: number; id?: string; function: { name?: string; arguments: string } }[];
  };
  finish_reason: Reply["finishReason"] | null;
  retry?: { attempt: number; reason: string };
}
