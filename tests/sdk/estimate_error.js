// The error of the meter's input estimate against a real tokenizer, for three kinds of text.
//
//     node estimate_error.js METER_TOOL        from the root of the repository
import { execFileSync } from "node:child_process";
import { readdirSync, readFileSync } from "node:fs";
import { getEncoding } from "js-tiktoken";

const PROMPT_CHARACTERS = 2000;
const TEMPLATE_TOKENS = 7; // what ChatML adds around one message
const encoding = getEncoding("o200k_base");

const readAll = (directory, suffix = "") =>
  readdirSync(directory)
    .filter((name) => name.endsWith(suffix))
    .map((name) => readFileSync(`${directory}/${name}`, "utf8"))
    .join("");

const kinds = {
  "English (licences)": readAll("/usr/share/common-licenses"),
  "C (the meter)": readAll("gateway/meter", ".c"),
  "JSON (a lock file)": readFileSync("tests/sdk/package-lock.json", "utf8"),
};

// The error of each prompt's estimate in per cent. With `learning` off, each is a worker's first call.
function computeErrors(text, learning) {
  const prompts = text.match(new RegExp(`[^]{${PROMPT_CHARACTERS}}`, "g"));
  const counts = prompts.map((prompt) => encoding.encode(prompt).length + TEMPLATE_TOKENS);
  const lines = prompts.map((content, i) => `${counts[i]} ${JSON.stringify({ messages: [{ role: "user", content }] })}\n`);
  const estimate = (input) => execFileSync(process.argv[2], ["estimate"], { input, encoding: "utf8" }).trim().split("\n");
  const estimates = learning ? estimate(lines.join("")) : lines.flatMap(estimate);

  return estimates.map((tokens, i) => (100 * (tokens - counts[i])) / counts[i]).slice(learning ? 1 : 0);
}

function formatRange(values) {
  const getQuantile = (fraction) => [...values].sort((a, b) => a - b)[Math.round(fraction * (values.length - 1))].toFixed(0);
  return `${getQuantile(0.5)}% (${getQuantile(0.05)} to ${getQuantile(0.95)})`.padStart(22);
}

console.log(`\n${"Input estimate: median (p5 to p95)".padEnd(36)}${"first call".padStart(22)}${"learned".padStart(22)}`);
for (const [kind, text] of Object.entries(kinds)) {
  console.log(kind.padEnd(36) + formatRange(computeErrors(text, false)) + formatRange(computeErrors(text, true)));
}
