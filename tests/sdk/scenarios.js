// What a user of the official SDKs sees through the gateway. A scenario throws on a mismatch.
//
//     KEY=... node scenarios.js SCENARIO BASE_URL [ARGUMENT]
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import Anthropic from "@anthropic-ai/sdk";
import OpenAI from "openai";

const [name, base, argument] = process.argv.slice(2);
const messages = [{ role: "user", content: "hi there" }];
const chatRequest = { model: "tiny", messages, max_tokens: 5 };

// The status of each attempt that the SDKs make, or its error.
const attempts = [];
// Faults for the fault proxy to inject, one for each attempt.
const faults = [];

async function recordFetch(url, init) {
  const headers = new Headers(init.headers);
  if (faults.length) headers.set("x-fault", faults.shift());
  try {
    const response = await fetch(url, { ...init, headers });
    attempts.push(response.status);
    return response;
  } catch (error) {
    attempts.push(error.name);
    throw error;
  }
}

const openai = new OpenAI({ baseURL: `${base}/v1`, apiKey: process.env.KEY, fetch: recordFetch });
const anthropic = new Anthropic({ baseURL: base, apiKey: process.env.KEY, authToken: null, fetch: recordFetch });

async function collectEvents(stream) {
  const events = [];
  for await (const event of await stream) events.push(event);
  return events;
}

// Each reads a stream to its end with the SDK's own helper, and checks that it ended as at its output limit.
const stoppedStreams = {
  async chat(n = 1) {
    const request = { model: "tiny", messages, n, stream_options: { include_usage: true } };
    const final = await openai.chat.completions.stream(request).finalChatCompletion();
    assert.deepEqual(final.choices.map((choice) => choice.finish_reason), Array(n).fill("length"));
    assert.ok(final.choices[0].message.content.length > 100 && final.usage.completion_tokens > 100);
    return final;
  },
  choices: () => stoppedStreams.chat(2),
  async completions() {
    const last = (await collectEvents(openai.completions.create({ model: "tiny", prompt: "hi", stream: true }))).at(-1);
    assert.equal(last.choices[0].finish_reason, "length");
    return last;
  },
  // llama.cpp's first event lacks the `output` that the SDK's helper needs, with or without a gateway.
  async responses() {
    const events = await collectEvents(openai.responses.create({ model: "tiny", input: "hi", stream: true }));
    const final = events.at(-1).response;
    assert.equal(final.incomplete_details.reason, "max_output_tokens");
    assert.equal(final.output[0].content[0].text, events.map((event) => event.delta ?? "").join(""));
    return events.at(-1);
  },
  async messages() {
    const stream = anthropic.messages.stream({ model: "tiny", messages });
    const events = await collectEvents(stream);
    const final = await stream.finalMessage();
    assert.equal(final.stop_reason, "max_tokens");
    assert.ok(final.content[0].text.length > 100 && final.usage.output_tokens > 100);
    return events.at(-1);
  },
};

const scenarios = {
  // Prints the total tokens that the SDKs report.
  async callEveryEndpoint() {
    const completion = { model: "tiny", prompt: "hi", max_tokens: 5 };
    const response = { model: "tiny", input: "hi", max_output_tokens: 5 };
    const results = [
      await openai.chat.completions.create(chatRequest),
      await openai.chat.completions.stream({ ...chatRequest, stream_options: { include_usage: true } }).finalChatCompletion(),
      await openai.completions.create(completion),
      (await collectEvents(openai.completions.create({ ...completion, stream: true }))).at(-1),
      await openai.embeddings.create({ model: "tiny", input: "hi" }),
      await openai.responses.create(response),
      (await collectEvents(openai.responses.create({ ...response, stream: true }))).at(-1).response,
      await anthropic.messages.create(chatRequest),
      await anthropic.messages.stream(chatRequest).finalMessage(),
    ];
    const tokens = (usage) => usage.total_tokens ?? usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens;

    assert.equal((await openai.models.list()).data.length, 1);
    console.log(results.reduce((sum, response) => sum + tokens(response.usage), 0));
  },

  // One at a time, under a request rate: a refusal is followed by a success, never by another.
  async waitAndSucceed() {
    await openai.chat.completions.create(chatRequest);
    await openai.chat.completions.create(chatRequest);
    await anthropic.messages.create(chatRequest);
    assert.match(attempts.join(" "), /^200 (429 )?200 (429 )?200$/);
    assert.ok(attempts.includes(429));
  },

  async spentQuota() {
    await assert.rejects(openai.chat.completions.create(chatRequest), {
      status: 429,
      type: "insufficient_quota",
      code: "quota_exceeded",
    });
    await assert.rejects(anthropic.messages.create(chatRequest), (error) => {
      return error instanceof Anthropic.RateLimitError && error.error.error.dimension === "quota";
    });
    assert.deepEqual(attempts, [429, 429]);
  },

  async timeoutAndRetry() {
    faults.push("delay=60000");
    await openai.chat.completions.create(chatRequest, { timeout: 1500 });
    assert.deepEqual(attempts, ["AbortError", 200]);
  },

  async stopped() {
    const last = await stoppedStreams[argument]();
    assert.equal(last.tollgate.stopped, "quota_exceeded");
  },

  // The server's connection breaks in the middle of each API's stream.
  async interrupted() {
    const starters = [
      () => openai.chat.completions.create({ ...chatRequest, max_tokens: 50, stream: true }),
      () => openai.completions.create({ model: "tiny", prompt: "hi", max_tokens: 50, stream: true }),
      () => openai.responses.create({ model: "tiny", input: "hi", max_output_tokens: 50, stream: true }),
      () => anthropic.messages.create({ ...chatRequest, max_tokens: 50, stream: true }),
    ];
    for (const startStream of starters) {
      faults.push("disconnect=12");
      await assert.rejects(collectEvents(startStream()), /failed before the end of the stream; the input and the output/);
    }
  },

  // A grammar makes the real server repeat itself.
  async repetition() {
    const repeat = (unit, type) => {
      const request = { ...chatRequest, max_tokens: 2000, grammar: `root ::= (${JSON.stringify(unit)})+`, ignore_eos: true };
      return openai.chat.completions.stream(request, { headers: { "Tollgate-Type": type } }).finalChatCompletion();
    };
    const loop = await repeat(" it is as it is", "guarded");

    assert.equal(loop.tollgate.stopped, "repetition");
    assert.equal(loop.choices[0].finish_reason, "length");
    assert.equal((await repeat("| a | a |\n", "guarded")).tollgate, undefined);
    assert.equal((await repeat(" it is as it is", "chat")).tollgate, undefined);
  },

  // Calls for ARGUMENT seconds, obeying Retry-After. Prints its counts of 200s, 429s and other results.
  async obeyRetryAfter() {
    for (const end = Date.now() + 1000 * Number(argument); Date.now() < end; await sleep(10)) {
      await openai.chat.completions.create(chatRequest, { maxRetries: 10, timeout: 5000 });
    }
    const count = (test) => attempts.filter(test).length;
    console.log(count((a) => a === 200), count((a) => a === 429), count((a) => a !== 200 && a !== 429));
  },
};

await scenarios[name]();
