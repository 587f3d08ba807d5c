// The pages work without this script. It keeps a page marked data-live up to date, or says that it cannot.

const PATIENCE_MS = 15000;

// Make `old` equal to `fresh` by changing only what differs, so that a selection and the focus stay.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.matches("form, [data-keep]")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  const ids = new Set([...fresh.children].map((it) => it.id));
  [...old.children].filter((it) => it.id && it.id !== "outcome" && !ids.has(it.id)).forEach((it) => it.remove());
  let next = old.querySelector(":scope > #outcome")?.nextSibling ?? old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const namesake = child.id && [...old.children].find((it) => it.id === child.id);
    while (namesake && next && next !== namesake && !next.id) next = removeAndGoOn(next);
    if (namesake && next !== namesake) old.insertBefore(namesake, next);
    const match = namesake || (next && !next.id && !child.id && next.nodeName === child.nodeName ? next : null);
    if (match) {
      if (match === next) next = next.nextSibling;
      morph(match, child);
    } else old.insertBefore(child, next);
  }
  while (next) next = removeAndGoOn(next);
}

function removeAndGoOn(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

// Returns why the page could not be brought up to date, or nothing.
async function update(main, url) {
  let reply, page;
  try {
    const options = { redirect: "manual", headers: { "Retinue-Refresh": "1" }, signal: AbortSignal.timeout(PATIENCE_MS) };
    reply = await fetch(url, options);
    page = new DOMParser().parseFromString(await reply.text(), "text/html");
  } catch {
    return "The console does not answer.";
  }
  if (reply.type === "opaqueredirect") return "You are signed out. Load the page again to sign in.";
  if (!reply.ok) return page.querySelector("#problem")?.textContent ?? "The console does not answer.";
  document.title = page.title;
  morph(main, page.querySelector("main"));
  followStreams();
}

async function keepUpdating(main, url) {
  const stale = document.querySelector("#stale");
  let updatedAt = new Date();
  let pauseMs = 300;
  while (main.hasAttribute("data-live")) {
    await new Promise((resolve) => setTimeout(resolve, pauseMs));
    if (document.hidden) continue;
    const began = performance.now();
    const why = await update(main, url);
    if (!why) updatedAt = new Date();
    const said = why ? `This page has not updated since ${updatedAt.toISOString().slice(11, 19)} UTC. ${why}` : "";
    if (stale.textContent !== said) stale.textContent = said;
    stale.hidden = !why;
    // A page that is slow to make is asked for less often.
    pauseMs = Math.min(1000 + 4 * (performance.now() - began), 10000);
  }
}

// An element marked data-stream shows an answer as it is written, until the page has the recorded one.
const followed = new WeakSet();

function followStreams() {
  for (const element of document.querySelectorAll("[data-stream]")) {
    if (followed.has(element)) continue;
    followed.add(element);
    const source = new EventSource(element.dataset.stream);
    const text = element.querySelector("p");
    const on = (kind, act) => source.addEventListener(kind, (event) => act(JSON.parse(event.data)));
    // Each connection begins at the start of the answer.
    source.onopen = () => (text.textContent = "");
    on("text", (event) => text.append(event.text));
    on("discard", () => (text.textContent = ""));
    on("end", ({ result }) => {
      source.close();
      element.dataset.round = result.round ?? "";
      if (!text.textContent) element.hidden = true;
      followStreams();
    });
  }
  const ended = document.querySelector("[data-stream][data-round]");
  if (ended && document.querySelector(`#round-${ended.dataset.round} .answered`)) ended.hidden = true;
}

const main = document.querySelector("main");
followStreams();
keepUpdating(main, main.dataset.live || location.href);
