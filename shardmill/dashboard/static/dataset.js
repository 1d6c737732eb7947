// Keeps a dataset's sections in step with the address, so that any view can be shared or gone back to.

import { load, patchChildren } from "./page.js";

const [dialog, outline, rows, constants, statistics] = ["value", "outline", "rows", "constants", "statistics"].map(
  (id) => document.getElementById(id),
);
const sections = [outline, dialog, rows, constants, statistics]; // Read in this order, the slowest last.
const asked = new Map([[outline, queryOf(outline)]]); // What each section shows, or is waiting for.
const edited = new WeakSet(); // Boxes with text that has been typed and not yet sent.

const commitOf = (section) => section.querySelector("[data-commit]")?.dataset.commit;
const isStale = (section) => (section !== dialog || dialog.open) && asked.get(section)?.text !== queryOf(section).text;

// Each call makes a new object, by which an answer is known to be for the latest question.
function queryOf(section) {
  const takes = section.dataset.takes.split(" ");
  const given = [...new URLSearchParams(location.search)].filter(([name]) => takes.includes(name));
  return { text: `?${new URLSearchParams(given.sort())}` };
}

function show(section, fresh) {
  for (const { id } of section.querySelectorAll("details[open]")) {
    fresh.querySelector(`#${id}`)?.setAttribute("open", "");
  }
  patchChildren(section, fresh);
  for (const box of section.querySelectorAll("input")) {
    if (!edited.has(box)) box.value = box.defaultValue;
  }
}

// For an answer that is not the section at all. The controls stay, so that it can be asked for again.
function showFailure(section, page) {
  const message = page?.querySelector("[data-message]")?.textContent ?? "The dashboard does not answer: try again.";
  const notice = Object.assign(document.createElement("p"), { className: "empty bad", role: "alert" });
  notice.textContent = message;
  const card = section.querySelector(".card") ?? section;
  for (const child of card.querySelectorAll(":scope > :not(header:first-child)")) child.remove();
  card.append(notice);
  asked.delete(section);
}

async function fill(section) {
  const query = queryOf(section);
  asked.set(section, query);
  const page = await load(section.dataset.section + query.text).catch(() => null);
  if (asked.get(section) !== query) return;
  section.ariaBusy = "false";
  if (!page?.querySelector("[data-commit], #schema")) return showFailure(section, page);
  show(section, page.body);
  // A commit since the others were read would leave the page disagreeing with itself.
  const commit = commitOf(section);
  const older = sections.filter((other) => commit && commitOf(other) && commitOf(other) !== commit);
  const idle = older.filter((other) => other.ariaBusy !== "true");
  for (const other of idle) asked.delete(other);
  if (idle.length) await update();
}

async function update() {
  const query = new URLSearchParams(location.search);
  const isOpen = query.has("cell") || query.has("constant");
  if (isOpen && !dialog.open) dialog.showModal();
  if (!isOpen) {
    dialog.close();
    dialog.replaceChildren();
    dialog.ariaBusy = "false";
    asked.delete(dialog);
  }
  for (const section of sections.filter(isStale)) {
    section.ariaBusy = "true";
    asked.delete(section); // It is read even if the address changes back before its turn.
  }
  for (const section of sections) {
    if (isStale(section)) await fill(section);
  }
}

// Set some parameters of the address, and keep the others. An empty value removes one.
async function change(section, changes) {
  const query = new URLSearchParams(location.search);
  for (const [name, value] of changes) {
    if (value) query.set(name, value);
    else query.delete(name);
  }
  history.pushState(null, "", query.size ? `?${query}` : location.pathname);
  asked.delete(section);
  await update();
}

document.addEventListener("click", (event) => {
  if (event.target === dialog) dialog.close(); // Only its backdrop is not covered by its content.
  const link = event.target.closest("[data-section] a[href^='?']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const [section, changes] = [link.closest("[data-section]"), new URLSearchParams(link.search)];
  const opensValue = changes.has("cell") || changes.has("constant");
  const staysInList = link.closest(".filters");
  if (!opensValue && !staysInList && section.getBoundingClientRect().top < 0) section.scrollIntoView();
  change(opensValue ? dialog : section, changes);
});
document.addEventListener("submit", (event) => {
  const section = event.target.closest("[data-section]");
  if (!section || event.target.method === "dialog") return;
  event.preventDefault();
  for (const box of event.target.elements) edited.delete(box);
  change(section, new FormData(event.target));
});
document.addEventListener("input", (event) => edited.add(event.target));
dialog.addEventListener("close", () => {
  const query = new URLSearchParams(location.search);
  if (dialog.open || !(query.has("cell") || query.has("constant"))) return;
  change(dialog, Object.entries({ cell: "", row: "", constant: "", line: "" }));
});
addEventListener("popstate", update);

update();
