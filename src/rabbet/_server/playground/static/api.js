// The page's client of the server. client/ is built from sdks/typescript: change it there.

import { Rabbet, Unauthorized } from "./client/index.js";

export let client = new Rabbet({ baseUrl: "v1" });
export let hasKey = false;

/** Kept in memory only, so that it goes with the tab. */
export function useKey(apiKey) {
  [client, hasKey] = [new Rabbet({ baseUrl: "v1", apiKey }), apiKey !== ""];
}

/** A 403 is about the page's address, which no key mends. */
export const needsKey = (error) => error instanceof Unauthorized && error.status !== 403;

/** The server's own words about keys are meant for programmers. */
export function explain({ status, message }) {
  if (status !== 401) return message;
  return hasKey ? "That API key is wrong." : "This server needs an API key.";
}
