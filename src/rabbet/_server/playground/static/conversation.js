// The history, and the requests that add to it.

import { client } from "./api.js";
import { byId, element, notify } from "./dom.js";
import { modelName } from "./model.js";
import { namingPictures } from "./picture-errors.js";
import { Question } from "./question.js";
import { Reply } from "./reply.js";
import { checkSettings, hasSchema, openingMessages, requestBody } from "./settings.js";
import { highlight } from "./sources.js";
import { Turn } from "./turn.js";

export class Conversation {
  #turns = [];
  #running = null; // aborts the last turn's request
  #log = element("div");
  #listeners;

  /** Takes the place of the one before. `record` is what another one gave. */
  constructor(record, listeners) {
    this.#listeners = listeners;
    for (const { question, reply } of record) {
      const turn = this.#add(question ? new Question(question) : this.pendingCalls);
      if (reply) turn.begin(Reply.restore(reply));
      this.#conclude(turn, reply?.problem);
    }
    byId("log").replaceChildren(this.#log);
  }

  /** The turns as plain data, a reply under way included. */
  get record() {
    return this.#turns.map((turn) => turn.record).filter(({ question, reply }) => question || reply);
  }

  get isBusy() {
    return this.#running !== null;
  }

  /** The calls that wait for their results. */
  get pendingCalls() {
    const { reply } = this.#turns.findLast((turn) => turn.reply) ?? {};
    return reply?.message.tool_calls ? reply.calls : null;
  }

  /** The messages of the request that would come next, or else of the last one. */
  currentMessages(draft) {
    const last = this.#turns.at(-1);
    if (this.pendingCalls && !this.isBusy) return this.#messagesOf(new Turn(this.pendingCalls));
    if (draft && !this.isBusy) return this.#messagesOf(new Turn(new Question(draft)));
    return last ? this.#messagesOf(last) : null;
  }

  say(draft) {
    this.#ask(this.#add(new Question(draft)));
  }

  stop() {
    if (!this.isBusy) return;
    this.#running.abort();
    this.#end();
  }

  #add(prompt) {
    const turn = new Turn(prompt);
    this.#turns.push(turn);
    this.#log.append(turn.node);
    return turn;
  }

  #remove(turn) {
    this.#turns = this.#turns.filter((other) => other !== turn);
    turn.node.remove();
  }

  #historyBefore(turn) {
    return this.#turns.filter((other) => other !== turn && other.reply);
  }

  #messagesOf(turn) {
    const history = this.#historyBefore(turn).flatMap(({ prompt, reply }) => [...prompt.messages, reply.message]);
    return [...openingMessages(), ...history, ...turn.prompt.messages];
  }

  async #ask(turn) {
    const messages = this.#messagesOf(turn);
    const reply = new Reply({ structured: hasSchema(), opening: openingMessages().length });
    const { signal } = (this.#running = new AbortController());
    turn.begin(reply);
    if (!turn.question) turn.prompt.lock(true);
    this.#listeners.onBusy(true);
    let failure;
    try {
      for await (const chunk of client.chunks(requestBody(messages, { model: modelName(), live: true }), signal)) {
        if (!signal.aborted) reply.add(chunk);
      }
    } catch (error) {
      const questions = [...this.#historyBefore(turn), turn].flatMap(({ question }) => question?.record ?? []);
      failure = namingPictures(error, messages, questions);
    }
    if (!signal.aborted) this.#end(failure);
  }

  #end(failure) {
    const turn = this.#turns.at(-1);
    this.#running = null;
    this.#conclude(turn, failure?.message);
    if (!turn.reply && (!turn.question || this.#listeners.takeBack(turn.question.record))) this.#remove(turn);
    this.#listeners.onBusy(false);
    if (failure) this.#listeners.onError(failure);
  }

  #conclude(turn, problem) {
    turn.end(problem);
    turn.show({ retry: () => checkSettings() && this.#ask(turn), edit: () => this.#edit(turn) });
    const { prompt, question, reply } = turn;
    if (!question) prompt.lock(Boolean(reply));
    if (!reply) return;
    const earlier = this.#historyBefore(turn).flatMap((each) => [...each.prompt.settle(), null]);
    highlight(reply.fields, [...Array(reply.opening), ...earlier, ...prompt.settle()]);
    reply.calls.onContinue = () => checkSettings() && this.#ask(this.#add(reply.calls));
  }

  #edit(turn) {
    if (!this.#listeners.takeBack(turn.question.record)) return notify("Send or clear your draft first.");
    this.#remove(turn);
    notify();
    byId("message").focus();
  }
}
