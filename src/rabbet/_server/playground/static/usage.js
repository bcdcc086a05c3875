// What a reply cost, and where its tokens came from.

import { element } from "./dom.js";

const SOURCES = {
  forced: "Dictated by the grammar",
  drafted: "Guessed ahead, and confirmed by the model",
  sampled: "Chosen by the model, one at a time",
};

export function usageBar({ prompt_tokens: prompt, prompt_tokens_details: details, extra }) {
  const { decode_tokens_per_s: speed, time_to_first_token_s: wait } = extra;
  const bar = element("div", { className: "bar", ariaHidden: "true" });
  const list = element("ul", { ariaLabel: "Figures" });
  for (const [source, title] of Object.entries(SOURCES)) {
    const count = extra[`${source}_tokens`];
    if (count) bar.appendChild(element("span", { className: source })).style.flexGrow = count;
    list.append(item(count, source, { title, className: source }));
  }
  list.append(item(`${details.cached_tokens} of ${prompt}`, "cached", { title: "Prompt tokens not read again" }));
  if (speed) list.append(item(speed.toFixed(1), "tokens/s"));
  if (wait) list.append(item(`${wait.toFixed(2)} s`, "to first token"));
  return element("div", { className: "usage" }, bar, list);
}

function item(amount, unit, properties) {
  return element("li", properties, element("b", {}, `${amount}`), ` ${unit}`);
}
