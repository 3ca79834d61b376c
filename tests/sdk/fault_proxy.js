// A proxy between nginx and the real server. It logs each request as JSON, and injects the faults that the
// request's X-Fault header names, such as "delay=20&disconnect=5".
//
//     node fault_proxy.js ADDRESS PORT SERVER_PORT LOG
//
//   delay=MS    wait before responding         canned          respond "{}" without calling the server
//   status=N    respond with that status       disconnect=N    close the connection after N events
//   no-usage    remove usage, timings          withhold-usage  never send the event with the usage
//   bytewise    write one byte at a time       repeat=N        send the second event N times
//   body=TEXT   the body for status=N or canned, which `chunked` sends without a length
//   pause=N     after N events, or with 0 before responding, wait until the file LOG.release exists
import { createHash } from "node:crypto";
import { once } from "node:events";
import { appendFileSync, existsSync } from "node:fs";
import http from "node:http";
import { buffer, text } from "node:stream/consumers";
import { setImmediate as yieldToEventLoop, setTimeout as sleep } from "node:timers/promises";

const [address, port, serverPort, log] = process.argv.slice(2);
const LOGGED_BODY_BYTES = 4096;

async function callServer(request, body, signal) {
  const options = { host: address, port: serverPort, path: request.url, method: request.method, agent: false, signal };
  const [upstream] = await once(http.request(options).end(body), "response");
  return upstream;
}

async function* readEvents(upstream) {
  let rest = "";
  for await (const chunk of upstream.setEncoding("utf8")) {
    const events = (rest + chunk).split(/(?<=\n\n)/);
    rest = events.at(-1).endsWith("\n\n") ? "" : events.pop();
    yield* events;
  }
}

async function writeEvent(response, data, fault, signal) {
  for (const chunk of fault.has("bytewise") ? data : [data]) {
    if (!response.write(chunk)) await once(response, "drain", { signal });
    if (fault.has("bytewise")) await yieldToEventLoop();
  }
}

async function waitIfPaused(fault, entry, signal) {
  while (fault.get("pause") === String(entry.events) && !existsSync(`${log}.release`)) await sleep(10, null, { signal });
}

async function proxyStream(upstream, response, fault, entry, signal) {
  for await (const event of readEvents(upstream)) {
    // The gateway requests these events and removes them, so the faults do not count them.
    if (event.includes('"prompt_progress":')) {
      await writeEvent(response, event, fault, signal);
      continue;
    }
    const hasUsage = event.includes('"usage":{');
    if (hasUsage && fault.has("no-usage")) continue;
    if (hasUsage && fault.has("withhold-usage")) await once(signal, "abort");
    await waitIfPaused(fault, entry, signal);
    if (fault.has("disconnect") && entry.events === Number(fault.get("disconnect"))) {
      await yieldToEventLoop(); // Node sends the events of one tick together, at its end
      return response.socket.end();
    }
    for (let left = entry.events === 1 ? Number(fault.get("repeat") ?? 1) : 1; left > 0; left--) {
      await writeEvent(response, fault.has("no-usage") ? event.replace(/,"timings":\{[^}]*\}/, "") : event, fault, signal);
      entry.events++;
    }
  }
  response.end();
}

async function proxyRequest(request, response, entry, signal) {
  const fault = new URLSearchParams(request.headers["x-fault"]);
  const body = await buffer(request);

  entry.sha256 = createHash("sha256").update(body).digest("hex");
  entry.body = body.subarray(0, LOGGED_BODY_BYTES).toString();
  await sleep(Number(fault.get("delay")), null, { signal });
  await waitIfPaused(fault, entry, signal);
  if (fault.has("status") || fault.has("canned")) {
    response.statusCode = Number(fault.get("status") ?? 200);
    response.setHeader("content-type", "application/json");
    if (fault.has("chunked")) response.flushHeaders();
    return response.end(fault.get("body") ?? "{}");
  }
  const upstream = await callServer(request, body, signal);
  const type = upstream.headers["content-type"];
  response.writeHead(upstream.statusCode, { "content-type": type, "x-ratelimit-limit-requests": "31337" });
  if (type === "text/event-stream") return proxyStream(upstream, response, fault, entry, signal);
  const json = JSON.parse(await text(upstream));
  if (fault.has("no-usage")) json.usage = json.timings = undefined;
  response.end(JSON.stringify(json));
}

http
  .createServer((request, response) => {
    const entry = { url: request.url, headers: request.headers, events: 0 };
    const closed = new AbortController();

    response.on("close", () => {
      closed.abort();
      appendFileSync(log, JSON.stringify({ ...entry, finished: response.writableEnded, closed_at: Date.now() }) + "\n");
    });
    proxyRequest(request, response, entry, closed.signal).catch((error) => {
      if (!closed.signal.aborted) console.error(error);
      response.destroy();
    });
  })
  .listen(Number(port), address);
