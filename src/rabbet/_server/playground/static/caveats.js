// Names the fields of a reply or a call that are not the model's own answer.

import { element } from "./dom.js";

export function caveats({ closed, overruled }) {
  const said = [
    ["Filled in, not the model's own answer", closed],
    ["The schema overruled the model at", overruled],
  ];
  return said
    .filter(([, paths]) => paths?.length)
    .map(([what, paths]) => element("p", { className: "hint" }, `${what}: ${paths.map((path) => path || "/").join(", ")}`));
}
