// Starts a stream of ten tokens, aborts after EVENTS events, and prints the time of the abort in ms.
//
//     KEY=... node abort_stream.js BASE_URL FAULT EVENTS [HEADER VALUE]
const [base, fault, events, ...header] = process.argv.slice(2);
const controller = new AbortController();
const response = await fetch(`${base}/v1/chat/completions`, {
  method: "POST",
  headers: [["authorization", `Bearer ${process.env.KEY}`], ["x-fault", fault], ...(header.length ? [header] : [])],
  body: '{"messages":[{"role":"user","content":"hi there"}],"max_tokens":10,"stream":true}',
  signal: controller.signal,
});
let received = "";

for await (const chunk of response.body.pipeThrough(new TextDecoderStream())) {
  received += chunk;
  if (received.split("\n\n").length > Number(events)) break;
}
console.log(Date.now());
controller.abort();
