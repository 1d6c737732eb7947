// The server writes all HTML. This keeps it fresh, and sends actions.

const REFRESH_MS = 1000;
const PATIENCE_MS = 20000;
const REFUSAL_MS = 15000;
const SETTLE_MS = 700; // Longer than a double click, whose second half would hit the button that comes next.
const main = document.querySelector("main");
const offline = document.getElementById("offline");
const refusal = document.getElementById("refusal");

function localiseTimes(root) {
  for (const element of root.querySelectorAll("time")) {
    const date = new Date(element.dateTime);
    const isToday = date.toDateString() === new Date().toDateString();
    const day = isToday ? {} : { day: "numeric", month: "short" };
    element.textContent = date.toLocaleString([], { ...day, hour: "numeric", minute: "2-digit" });
    element.title = date.toLocaleString();
  }
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const keyOf = (node) => node.id || node.dataset?.key;

// Change only what differs, so that focus, selection and scrolling survive.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

export function patchChildren(old, fresh) {
  const wanted = new Set([...fresh.children].map(keyOf));
  const keyed = new Map();
  for (const child of [...old.children].filter(keyOf)) {
    if (wanted.has(keyOf(child))) keyed.set(keyOf(child), child);
    else child.remove();
  }
  const focused = document.activeElement;
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const isAlike = next?.nodeName === child.nodeName && !keyOf(next);
    const match = keyOf(child) ? keyed.get(keyOf(child)) : isAlike ? next : null;
    if (match && match === next) next = next.nextSibling;
    else old.insertBefore(match ?? child, next);
    if (match) patch(match, child);
  }
  while (next) {
    const spare = next;
    next = next.nextSibling;
    spare.remove();
  }
  if (document.activeElement !== focused) focused.focus({ preventScroll: true });
}

export async function load(url, signal) {
  const response = await fetch(url, { signal });
  if (response.status === 401) location.reload();
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  localiseTimes(page);
  return page;
}

let refreshes = 0;

async function refresh() {
  const number = ++refreshes;
  try {
    const page = await load(location.href, AbortSignal.timeout(PATIENCE_MS));
    if (number !== refreshes) return;
    const fresh = page.querySelector("main#main"); // A proxy's error page has none.
    if (!fresh.hasAttribute("data-live")) return location.reload();
    patch(main, fresh);
    document.title = page.title;
    offline.hidden = true;
  } catch {
    offline.hidden = false;
  }
}

async function keepFresh() {
  for (let beat = 1; ; beat++) {
    await sleep(REFRESH_MS);
    if (!document.hidden || beat % 15 === 0) await refresh(); // A hidden tab still shows its title.
  }
}

// Returns why the action was refused, or nothing if it was done.
async function post(url) {
  try {
    const response = await fetch(url, { method: "POST" });
    return response.ok ? "" : (await response.json()).error;
  } catch {
    return "the dashboard does not answer";
  }
}

function showRefusal(message) {
  refusal.firstElementChild.textContent = message;
  refusal.hidden = false;
  clearTimeout(refusal.timer);
  refusal.timer = setTimeout(() => (refusal.hidden = true), REFUSAL_MS);
}

async function act(button) {
  if (document.body.classList.contains("acting")) return;
  if (button.dataset.confirm && !confirm(button.dataset.confirm)) return;
  document.body.classList.add("acting");
  refusal.hidden = true;
  const [label, settled] = [button.textContent, sleep(SETTLE_MS)];
  const reason = await post(button.dataset.post);
  if (reason) showRefusal(`${label} did not work: ${reason}`);
  await refresh();
  if (!button.isConnected) main.focus({ preventScroll: true });
  await settled;
  document.body.classList.remove("acting");
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-post]");
  if (button && event.detail < 2) act(button);
  if (event.target.closest("#refusal button")) refusal.hidden = true;
});

localiseTimes(document);
if (main.hasAttribute("data-live")) {
  keepFresh();
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
}
