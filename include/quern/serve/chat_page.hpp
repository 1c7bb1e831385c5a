// The chat page. It loads nothing but the API, and puts every text into the document as text.
#pragma once

#include <string_view>

namespace quern::detail::serve {

inline constexpr std::string_view chat_page_policy =
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

inline constexpr std::string_view chat_page = R"html(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>quern</title>
<link rel="icon" href="data:,">
<style>
  :root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif; }
  body { display: flex; flex-direction: column; gap: .75rem; box-sizing: border-box; height: 100dvh;
         max-width: 50rem; margin: 0 auto; padding: 1rem; }
  header, form { display: flex; flex-wrap: wrap; gap: .5rem; align-items: center; }
  h1 { margin: 0 auto 0 0; font-size: 1.25rem; }
  button, input, select, textarea { font: inherit; padding: .25rem .6rem; max-width: 100%; box-sizing: border-box; }
  input[type=number] { width: 6rem; }
  textarea { flex: 1; resize: vertical; }
  #settings label { display: inline-block; margin: .5rem 1rem 0 0; }
  #log { flex: 1; overflow-y: auto; }
  .turn { margin: .75rem 0; white-space: pre-wrap; overflow-wrap: anywhere; }
  .user { margin-left: 15%; padding: .5rem .75rem; border-radius: .5rem; background: #8882; }
  .turn details, .note { opacity: .7; font-size: .875rem; }
  #error { margin: 0; color: #d33; }
</style>
<header>
  <h1>quern</h1>
  <input id="key" type="password" placeholder="API key" aria-label="API key" autocomplete="off" hidden>
  <select id="model" aria-label="Model"></select>
  <button id="clear">New chat</button>
</header>
<details id="settings">
  <summary>Settings</summary>
  <label>System prompt <input id="system"></label>
  <label>Temperature <input id="temperature" type="number" min="0" max="2" step="0.1" value="0.8"></label>
  <label>Most tokens <input id="limit" type="number" min="1" value="1024"></label>
</details>
<main id="log" role="log"></main>
<p id="error" role="alert"></p>
<form id="form">
  <textarea id="message" rows="2" placeholder="Message" aria-label="Message" autofocus></textarea>
  <button id="send">Send</button>
  <button id="stop" type="button" hidden>Stop</button>
</form>
<script type="module">
const byId = id => document.getElementById(id);
let messages = [];
let running = null;  // the AbortController of the reply that is coming

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), {className, textContent: text}));
}

async function call(path, options = {}) {
  const headers = {"Content-Type": "application/json", Authorization: "Bearer " + byId("key").value};
  const response = await fetch(path, {...options, headers});
  if (response.status === 401) byId("key").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function listModels() {
  try {
    const {data} = await (await call("v1/models")).json();
    byId("model").replaceChildren(...data.map(model => new Option(model.id, model.id)));
    byId("error").textContent = "";
  } catch (error) {
    byId("error").textContent = error.message;
  }
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "";;) {
    const {value, done} = await reader.read();
    if (done) throw new Error("the connection closed before the reply ended");
    const events = (held + value).split("\n\n");
    held = events.pop();
    for (const data of events.map(event => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function requestFor(question) {
  const numberIn = id => byId(id).value === "" ? null : Number(byId(id).value);
  const system = byId("system").value ? [{role: "system", content: byId("system").value}] : [];
  return JSON.stringify({model: byId("model").value || null, messages: [...system, ...messages, question], stream: true,
                         temperature: numberIn("temperature"), max_tokens: numberIn("limit")});
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = byId("clear").disabled = running !== null;
  byId("stop").hidden = running === null;
}

async function ask(text) {
  const log = byId("log"), question = {role: "user", content: text};
  const asked = add(log, "div", "turn user", text), turn = add(log, "div", "turn assistant");
  const fold = Object.assign(add(turn, "details", ""), {hidden: true});
  add(fold, "summary", "", "Reasoning");
  const reasoning = add(fold, "div", "reasoning"), content = add(turn, "div", "content");
  log.scrollTop = log.scrollHeight;
  byId("error").textContent = byId("message").value = "";
  setRunning(new AbortController());
  let hasBegun = false;
  try {
    const response = await call("v1/chat/completions", {method: "POST", body: requestFor(question), signal: running.signal});
    for await (const {choices: [{delta, finish_reason}]} of chunksOf(response)) {
      const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      hasBegun = true;
      if (delta.reasoning_content) fold.hidden = false;
      reasoning.append(delta.reasoning_content ?? "");
      content.append(delta.content ?? "");
      if (finish_reason === "length") add(turn, "div", "note", "Cut at the limit on tokens.");
      if (follows) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") byId("error").textContent = error.message;
  }
  if (hasBegun) {
    messages.push(question, {role: "assistant", content: content.textContent, reasoning_content: reasoning.textContent});
  } else {
    asked.remove();
    turn.remove();
    byId("message").value ||= text;
  }
  setRunning(null);
}

byId("form").onsubmit = event => {
  event.preventDefault();
  if (running === null && byId("message").value.trim()) ask(byId("message").value);
};
byId("message").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("form").requestSubmit();
};
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = () => {
  messages = [];
  byId("log").replaceChildren();
};
byId("key").onchange = listModels;
listModels();
</script>
</html>
)html";

}  // namespace quern::detail::serve
