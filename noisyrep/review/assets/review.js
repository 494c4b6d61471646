// The review. noisyrep.review.report writes the data, and review.html the frame.
// Names are users' text: they are only ever set as text, and only used as keys of a Map.
"use strict";

const $ = id => document.getElementById(id);
const all = selector => [...document.querySelectorAll(selector)];
const { scopes, page, numeric, tagging, classes, noiseRate, header, guard, earlier, items, neighbours } =
  JSON.parse($("review-data").textContent);
const { shown, wide, columns, nColumns } = JSON.parse($("preview-data").textContent);
const PARTS = new Map([
  ["errors", "Likeliest errors"], ["teach", "Teach the model"], ["audit", "Random audit"], ["test", "Test labels"],
]);

function make(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const commas = number => number.toLocaleString("en");
const counted = (number, noun) => `${commas(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = share => (share >= 0.995 ? ">99%" : share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
const folded = text => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();
const noun = tagging ? "tag" : "class";
const namesIn = label => (!label || label === tagging?.none ? [] : tagging ? label.split(tagging.separator) : [label]);

// ---- Decisions
// Each has a key of its own in localStorage, so that two tabs never overwrite each other's work.

const PREFIX = "noisyrep:1:"; // 1 is the version of what is stored
const keyOf = ({ split, id }) => `${PREFIX}${split === "test" ? scopes.test : scopes.train}:${id}`;
const earlierRows = (earlier ?? []).map(row => Object.fromEntries(header.map((name, i) => [name, row[i]])));
const earlierByKey = new Map();
for (const row of earlierRows) {
  if (!earlierByKey.has(keyOf(row))) earlierByKey.set(keyOf(row), []);
  earlierByKey.get(keyOf(row)).push(row);
}
for (const item of items) item.key = keyOf(item);
const itemByKey = new Map(items.map(item => [item.key, item]));
const decisions = new Map();
const unstored = new Map(); // what the browser refused to keep; null stands for a removal
const steps = []; // to undo

function store(key, text) {
  try {
    if (text === null) localStorage.removeItem(key);
    else localStorage.setItem(key, text);
    return true;
  } catch {
    $("no-storage").hidden = false;
    return false;
  }
}

function write(key, record) {
  if (record) decisions.set(key, record);
  else decisions.delete(key);
  if (store(key, record && JSON.stringify(record))) unstored.delete(key);
  else unstored.set(key, record);
}

// A decision from an earlier page is spent once a fit has read it: from then on, the run's own reviews count.
function stillCounts(key, record) {
  const item = itemByKey.get(key);
  if (item && item.hash !== record.hash) return false;
  const wasRead = row => record.saved || (row.decision === record.decision && row.label === record.label);
  return record.page === page || !earlierByKey.get(key)?.some(wasRead);
}

function parsed(text) {
  try {
    const record = JSON.parse(text);
    return header.every(name => typeof record[name] === "string") ? record : null;
  } catch {
    return null;
  }
}

function readStore() {
  decisions.clear();
  try {
    for (const key of Object.keys(localStorage)) {
      if (!Object.values(scopes).some(scope => key.startsWith(`${PREFIX}${scope}:`))) continue;
      const record = parsed(localStorage.getItem(key));
      if (record && stillCounts(key, record)) decisions.set(key, record);
    }
    $("reviewer").value = localStorage.getItem(`${PREFIX}reviewer`) ?? $("reviewer").value;
  } catch {
    $("no-storage").hidden = false;
  }
  for (const [key, record] of unstored) {
    if (record) decisions.set(key, record);
    else decisions.delete(key);
  }
}

// An answer given with the model's opinion on show is no answer to the audit.
function decisionOn(item) {
  const record = decisions.get(item.key);
  return item.part === "audit" && record?.source !== "audit" ? undefined : record;
}

const isOpen = item => !decisionOn(item);
const nUnsaved = () => [...decisions.values()].filter(record => !record.saved).length;

function verdict(item) {
  const { decision, label } = decisionOn(item);
  if (decision !== "label") return decision === "drop" ? "dropped" : "unsure";
  return label === item.given ? `kept as ${label}` : `${item.given === null ? "labelled" : "changed to"} ${label}`;
}

// ---- trusted.csv, with the guard against formulas that noisyrep.data.tables.write_csv has

const FORMULA = new RegExp(`^(?:${guard.formula})`), NUMBER = new RegExp(`^(?:${guard.number})$`);

function cell(text) {
  const safe = FORMULA.test(text) && !NUMBER.test(text) ? `'${text}` : text;
  return /[",;\t\r\n]|^ | $/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
}

function save() {
  readStore();
  const kept = earlierRows.filter(row => !decisions.has(keyOf(row)));
  if (!kept.length && !decisions.size) {
    show("review");
    return say("There is nothing to save yet.");
  }
  for (const [key, record] of [...decisions]) {
    if (!record.saved) write(key, { ...record, reviewer: record.reviewer || $("reviewer").value.trim(), saved: true });
  }
  const fresh = [...decisions.values()].sort((a, b) => a.time - b.time);
  const lines = [header, ...[...kept, ...fresh].map(row => header.map(name => cell(row[name])))];
  const file = new Blob(lines.map(line => `${line.join(",")}\r\n`), { type: "text/csv;charset=utf-8" });
  make("a", { href: URL.createObjectURL(file), download: $("saved").dataset.file }).click();
  const also = kept.length ? `, and ${counted(kept.length, "review")} that the run already had` : "";
  $("saved-text").textContent = `It holds ${counted(fresh.length, "new decision")}${also}.`;
  undoneSinceSave = false;
  draw();
  $("saved").showModal();
}

// ---- The queue

const NO_FILTER = { part: null, name: null, pair: null };
let view = "summary", filter = NO_FILTER, current = null, undoneSinceSave = false;

function passes(item, { part, name, pair } = filter) {
  if (part !== null && item.part !== part) return false;
  if (name === null && pair === null) return true;
  if (item.part === "audit") return false; // a choice among them would no longer be random
  return name !== null ? [item.given, item.fix].flatMap(namesIn).includes(name) : item.given === pair[0] && item.fix === pair[1];
}

// Of the audit, only the answered rows and the next one can be reached.
function reachable() {
  const nextAudit = items.find(item => item.part === "audit" && isOpen(item));
  return items.filter(item => passes(item) && (item.part !== "audit" || item === nextAudit || !isOpen(item)));
}

function nextOpen(after) {
  const open = reachable().filter(isOpen), start = items.indexOf(after);
  return open.find(item => items.indexOf(item) > start) ?? open[0];
}

function setFilter(change) {
  filter = { ...filter, ...change };
  history.replaceState({ filter }, "");
  current = nextOpen() ?? reachable()[0] ?? null;
  draw();
  announce();
}

function goTo(item) {
  if (!passes(item)) setFilter(NO_FILTER);
  current = item;
  draw();
}

function move(by) {
  const list = reachable(), item = list[Math.max(0, Math.min(list.length - 1, list.indexOf(current) + by))];
  if (item) goTo(item);
  announce();
}

function decide(item, decision, label = "", stay = false) {
  if (!item) return;
  const { id, hash, split, source, key } = item;
  const wasOpen = isOpen(item), reviewer = $("reviewer").value.trim();
  const time = Math.max(Date.now(), ...steps.slice(-1).map(step => step.time + 1));
  steps.push({ item, time, before: decisions.get(key) ?? null });
  write(key, { id, label, source, decision, reviewer, hash, split, given_label: item.given, page, time });
  current = stay ? item : nextOpen(item) ?? item;
  draw();
  say(`${wasOpen ? "Last" : "Revised"}: ${verdict(item)} (${id})`);
}

// A toggle is a decision on the whole set, so none is lost by moving on.
const tagsOn = item => namesIn(decisionOn(item)?.decision === "label" ? decisionOn(item).label : item.given);

function toggle(item, tag) {
  if (!item || tag === undefined) return;
  const tags = new Set(tagsOn(item));
  if (!tags.delete(tag)) tags.add(tag);
  const isSame = label => label && namesIn(label).length === tags.size && namesIn(label).every(name => tags.has(name));
  decide(item, "label", [item.given, item.fix].find(isSame) ?? ([...tags].sort().join(tagging.separator) || tagging.none), true);
}

// Up to ten tags keep their digits throughout. Of more, a card offers those that it is about.
function tagsOffered(item) {
  const own = [...namesIn(item.given), ...namesIn(item.fix), ...(item.doubts ?? []).map(([tag]) => tag)];
  return [...new Set([...(classes.length > 10 ? own : classes), ...tagsOn(item)])];
}

const digitOf = (tag, place) => (areDigits && /^\d$/.test(tag) ? tag : place < 10 && !areDigits ? String((place + 1) % 10) : undefined);

// When this visit's steps are used up, as after a reload, the latest decisions are taken back in turn.
function undo() {
  const latest = () => items.filter(decisionOn).sort((a, b) => decisionOn(b).time - decisionOn(a).time)[0];
  const { item, before } = steps.pop() ?? { item: latest(), before: null };
  if (!item) return say("There is nothing to undo.");
  undoneSinceSave ||= Boolean(decisions.get(item.key)?.saved);
  write(item.key, before && { ...before, saved: false });
  goTo(item);
  say(`Undone: ${item.id} is ${isOpen(item) ? "open" : verdict(item)} again.`);
}

// ---- Drawing

function outlook(list) {
  const open = list.filter(isOpen);
  const chance = item => (item.given === null ? 0 : item.part === "audit" ? noiseRate : item.wrong ?? 0);
  const errors = Math.round(open.reduce((sum, item) => sum + chance(item), 0));
  if (!open.length) return list.length ? `All ${commas(list.length)} are decided.` : "Nothing matches this filter.";
  const gain = noiseRate === null ? " to learn how many are wrong" : `, find about ${counted(errors, "error")}`;
  return `Check ${open.length === 1 ? "this one" : `these ${commas(open.length)}`}${gain}.`;
}

// What can be shown of an example: any of image, audio, note, text, marked and cells.
function cardOf(example) {
  const found = shown[example.shown];
  return typeof found === "string" ? { image: found } : Array.isArray(found) ? { cells: found } : found ?? {};
}

function picture(example, attributes = {}) {
  const { image } = cardOf(example);
  return image ? [make("img", { src: image, alt: example.id, ...attributes })] : [];
}

function player(example) {
  const { audio, note } = cardOf(example);
  const controls = audio ? [make("audio", { src: audio, controls: "", "aria-label": `Play ${example.id}` })] : [];
  // The browser's own controls would keep the focus after a click, and swallow the keys.
  for (const type of ["play", "pause", "seeked"]) {
    controls[0]?.addEventListener(type, ({ target }) => document.activeElement === target && focusCurrent());
  }
  return [...controls, ...(note ? [make("small", {}, note)] : [])];
}

function passage(example, tag = "span") {
  const { text, marked = [] } = cardOf(example);
  if (text === undefined) return [];
  const pieces = text.split(/([\p{L}\p{M}\p{N}_]+)/u).map(word => (marked.includes(word.toLowerCase()) ? make("mark", {}, word) : word));
  return [make(tag, { class: "text", dir: "auto" }, ...pieces)];
}

function opinion(item) {
  if (item.part === "audit") return "Drawn at random. The model's opinion is hidden, so that it cannot sway you.";
  const wrong = item.wrong === null ? "" : `${percent(item.wrong)} chance that the ${numeric ? "value" : "label"} is wrong. `;
  const sure = item.sure === null ? "" : `The model is ${percent(item.sure)} sure of its suggestion.`;
  return (item.given === null ? "This has no label. " : wrong) + (item.agrees ? "The model leans to keeping it." : sure);
}

// A neighbour that was reviewed is shown with what the reviewer said.
function labelOf(neighbour) {
  const key = keyOf({ split: "train", id: neighbour.id }), rows = earlierByKey.get(key);
  const record = decisions.get(key) ?? (rows?.length === 1 ? rows[0] : undefined);
  if (record?.decision === "drop") return { text: "dropped" };
  if (record?.label) return { label: record.label, text: `✓ ${record.label}` };
  return { label: neighbour.given, text: neighbour.given ?? "no label" };
}

function comparison(item, near) {
  const head = (text, id) => make("th", { scope: "col" }, text, make("small", { class: "id", title: id }, id));
  const values = i => [item, ...near].map(example => make("td", {}, cardOf(example).cells?.[i] ?? ""));
  const notes = [
    near.length ? "Beside it are the nearest examples, under their labels." : "",
    nColumns > columns.length ? `These are the first ${columns.length} of ${commas(nColumns)} columns.` : "",
  ];
  return make("table", {},
    make("caption", {}, notes.join(" ")),
    make("thead", {}, make("tr", {},
      make("th", { scope: "col" }, "Column"), head("This row", item.id), ...near.map(n => head(labelOf(n).text, n.id)))),
    make("tbody", {}, ...columns.map((name, i) => make("tr", {}, make("th", { scope: "row" }, name), ...values(i)))));
}

function drawExample(item) {
  const near = item.near.map(index => neighbours[index]), { cells, text, marked } = cardOf(item);
  const isRow = Boolean(cells) && text === undefined;
  const [image] = picture(item);
  image?.addEventListener("load", () => image.classList.toggle("tiny", image.naturalWidth < 100));
  const bare = make("p", {}, make("b", {}, item.id), make("span", { class: "quiet" }, "There is no preview. Look it up by this id."));
  const why = marked?.length ? [make("small", {}, `The marked words are commoner under ${item.fix} than under ${item.given}.`)] : [];
  const parts = [...(image ? [image] : []), ...player(item), ...passage(item, "blockquote"), ...why, ...(cells ? [comparison(item, near)] : [])];
  if (onStage !== item || cells) $("stage").replaceChildren(...(parts.length ? parts : [bare]));
  onStage = item;
  const tile = neighbour => {
    const { label, text } = labelOf(neighbour), tone = label === item.given ? "same" : label === item.fix ? "other" : "";
    const id = shown[neighbour.shown] ? [] : [make("small", {}, neighbour.id)];
    return make("div", { class: `tile ${tone}`, title: `${neighbour.id}: ${text}` },
      ...picture(neighbour), make("span", { class: `caption${id.length ? "" : " id"}` }, text, ...id), ...passage(neighbour));
  };
  $("near").replaceChildren(...(isRow || !near.length ? [] : [
    make("h2", {}, "Nearest examples, with their labels"), make("div", { class: "four" }, ...near.map(tile)),
  ]));
}

function drawTags(item) {
  const doubts = new Map(item.doubts ?? []), on = tagsOn(item), given = namesIn(item.given);
  const focused = [...$("tags").children].indexOf(document.activeElement);
  $("tags").replaceChildren(...tagsOffered(item).map((tag, place) => {
    const digit = digitOf(tag, place), key = digit && !areDigits ? [make("kbd", {}, digit), " "] : [];
    const doubt = doubts.has(tag) ? [" ", make("small", {}, `${percent(doubts.get(tag))} ${given.includes(tag) ? "surplus" : "missing"}`)] : [];
    const button = make("button", { title: tag, "aria-pressed": on.includes(tag), ...(digit && { "aria-keyshortcuts": digit }) }, ...key, tag, ...doubt);
    button.addEventListener("click", event => {
      toggle(item, tag);
      if (event.detail) focusCurrent(); // after a click, Enter goes on
    });
    return button;
  }));
  $("tags").children[focused]?.focus();
}

function drawCard(item, list) {
  const record = decisionOn(item), label = record?.decision === "label" ? record.label : undefined;
  const text = (id, value) => {
    $(id).textContent = value;
    $(id).classList.toggle("long", value.length > 16);
  };
  const button = (action, isPossible, isChosen) => {
    const element = document.querySelector(`#controls [data-do=${action}]`);
    element.setAttribute("aria-disabled", !isPossible);
    element.setAttribute("aria-pressed", isChosen);
    return element;
  };
  drawExample(item);
  if (tagging) drawTags(item);
  text("part", PARTS.get(item.part));
  text("position", `· ${commas(list.indexOf(item) + 1)} of ${commas(list.length)}`);
  text("decided", record ? `✓ ${verdict(item)}` : "");
  text("name", `id ${item.id}`);
  $("name").title = item.id;
  text("opinion", opinion(item));
  const spaced = label => (tagging && namesIn(label).join(", ")) || label;
  text("given", spaced(item.given) ?? "none");
  text("fix", spaced(item.fix) ?? (item.part === "audit" ? "hidden" : "none"));
  text("fix-kind", item.agrees ? "Take the runner-up" : "Accept the suggestion");
  $("answers").hidden = !item.answers;
  const answers = (item.answers ?? []).map(({ reviewer, answer }) => `${reviewer || "unnamed"}: ${answer}`);
  text("answers", `Reviewers disagree. ${answers.join("; ")}`);
  button("keep", item.given !== null, label === item.given);
  button("accept", Boolean(item.fix), Boolean(label) && label === item.fix).classList.toggle("weak", !item.fix || item.agrees);
  for (const action of ["drop", "unsure"]) button(action, true, record?.decision === action);
  [...$("digits").children].forEach((element, i) => element.setAttribute("aria-pressed", label === classes[i]));
}

// A tile is made when the overview first shows it, and its caption only when that changes.
const tiles = new Map();
let inGrid = [], gridLength = 120, onStage = null;

function tileOf(item) {
  if (!tiles.has(item)) {
    const words = passage(item), cells = words.length ? [] : cardOf(item).cells?.slice(0, 4) ?? [];
    const pairs = cells.flatMap((value, i) => [make("dt", {}, columns[i]), make("dd", {}, value)]);
    const images = picture(item, { loading: "lazy", alt: "" });
    const caption = make("span", { class: "caption" });
    const element = make("button", { class: "tile", tabindex: -1 }, ...images, caption, ...words, ...(cells.length ? [make("dl", {}, ...pairs)] : []));
    element.addEventListener("click", () => {
      goTo(item);
      show("review");
    });
    tiles.set(item, { element, caption });
  }
  const tile = tiles.get(item), chance = item.wrong == null ? PARTS.get(item.part) : `${percent(item.wrong)} wrong`;
  const note = isOpen(item) ? chance + (item.split === "test" ? " (test)" : "") : `✓ ${verdict(item)}`;
  if (tile.note !== note) {
    const fix = !item.fix ? [] : item.agrees ? [` or ${item.fix}`] : [" → ", make("b", {}, item.fix)];
    tile.caption.replaceChildren(make("span", { class: "given" }, item.given ?? "no label"), ...fix,
      make("small", {}, note), make("small", { class: "id", title: item.id }, item.id));
    tile.element.classList.toggle("decided", !isOpen(item));
    tile.note = note;
  }
  return tile.element;
}

function drawGrid() {
  const list = reachable(), hadFocus = $("grid").contains(document.activeElement);
  const wanted = list.slice(0, Math.max(gridLength, list.indexOf(current) + 60)).map(tileOf);
  const staying = new Set(wanted);
  for (const element of inGrid) if (!staying.has(element)) element.remove();
  wanted.forEach((element, i) => element.isConnected || (i ? wanted[i - 1].after(element) : $("grid").prepend(element)));
  inGrid = wanted;
  for (const element of wanted) {
    const isCurrent = element === tiles.get(current)?.element;
    if (isCurrent !== (element.tabIndex === 0)) {
      element.tabIndex = isCurrent ? 0 : -1;
      element.setAttribute("aria-current", isCurrent);
    }
  }
  gridEnd.disconnect();
  if (wanted.length < list.length) gridEnd.observe(wanted.at(-1));
  if (hadFocus && document.activeElement !== tiles.get(current)?.element) focusCurrent();
}

const gridEnd = new IntersectionObserver(entries => {
  if (!entries.some(entry => entry.isIntersecting)) return;
  gridLength = inGrid.length + 120;
  drawGrid();
}, { rootMargin: "800px" });

function draw() {
  const list = items.filter(item => passes(item)), nDecided = list.filter(decisionOn).length, unsaved = nUnsaved();
  if (!reachable().includes(current)) current = nextOpen() ?? reachable()[0] ?? null;
  const state = unsaved ? `${commas(unsaved)} not saved` : undoneSinceSave ? "changed since saving" : "all saved";
  $("tally").textContent = decisions.size || undoneSinceSave ? `${counted(decisions.size, "decision")}, ${state}` : "";
  $("promise").textContent = outlook(items);
  if (view === "summary") return;

  for (const button of $("parts").children) {
    const part = button.dataset.part ?? null;
    button.setAttribute("aria-pressed", part === filter.part);
    button.lastChild.textContent = commas(items.filter(item => passes(item, { ...filter, part }) && isOpen(item)).length);
  }
  if (!numeric) {
    $("class-filter").textContent = filter.name === null ? `Any ${noun}` : `${tagging ? "Tag" : "Class"}: ${filter.name}`;
    $("pair-filter").textContent = filter.pair === null ? "Any pair" : filter.pair.join(" → ");
    $("class-filter").parentNode.classList.toggle("on", filter.name !== null);
    $("pair-filter").parentNode.classList.toggle("on", filter.pair !== null);
  }
  const isFix = item => decisionOn(item)?.decision === "label" && item.given !== null && decisionOn(item).label !== item.given;
  $("expect").textContent = outlook(list);
  $("done").textContent = `${commas(nDecided)} of ${commas(list.length)} decided, ${counted(list.filter(isFix).length, "error")} found`;
  Object.assign($("progress"), { max: Math.max(1, list.length), value: nDecided });
  $("finished").hidden = !list.length || nDecided < list.length;
  const nLeft = items.filter(isOpen).length;
  $("finished-text").textContent = nLeft ? `These are done; ${commas(nLeft)} more lie outside the filter.` : "The queue is done. Save, and refit for the next one.";
  $("card").hidden = view !== "review" || !current;
  $("grid").hidden = $("grid-keys").hidden = view !== "overview";
  if (view === "overview") drawGrid();
  else if (current) drawCard(current, list);
}

function announce() {
  $("spoken").textContent = "";
  if (!current || view !== "review") return;
  const labels = `labelled ${current.given ?? "nothing"}${current.fix ? `, perhaps ${current.fix}` : ""}`;
  $("spoken").textContent = `Now ${current.id}, ${labels}. ${isOpen(current) ? opinion(current) : verdict(current)}`;
}

function say(text) {
  $("said").textContent = text;
  announce();
}

function focusCurrent() {
  if (view === "overview") tiles.get(current)?.element.focus();
  else (view === "review" ? $("card") : document.querySelector("h1")).focus({ preventScroll: true });
}

function enter(wanted) {
  view = items.length && ["review", "overview"].includes(wanted) ? wanted : "summary";
  for (const audio of all("#stage audio")) audio.pause();
  $("summary-view").hidden = view !== "summary";
  $("queue-view").hidden = view === "summary";
  for (const link of all("#top nav a")) link.setAttribute("aria-current", link.hash === `#${view}` ? "page" : "false");
  history.replaceState({ filter }, "");
  draw();
  scrollTo(0, 0);
  focusCurrent();
  announce();
}

function show(wanted) {
  if (wanted !== view) history.pushState(null, "", `#${wanted}`);
  enter(wanted);
}

// ---- The picker: one searchable list for classes, new names, numbers and filters

const MOST_OPTIONS = 50;
let picker = null;

function openPicker(title, find, example) {
  picker = { find };
  $("picker-title").textContent = title;
  $("picker-preview").replaceChildren(...(example ? picture(example) : []));
  $("search").value = "";
  $("picker").showModal();
  $("search").focus();
  listOptions();
}

function listOptions() {
  const { options, note } = picker.find($("search").value.trim());
  picker.options = options;
  $("options").replaceChildren(...options.map((option, i) => {
    const element = make("div", { role: "option", id: `option-${i}` }, make("span", {}, option.text), make("small", {}, option.note ?? ""));
    element.addEventListener("click", () => choose(option));
    return element;
  }));
  $("picker-note").textContent = note ?? "";
  highlight(options[0]?.needsChoosing ? -1 : 0);
}

function highlight(index) {
  picker.index = Math.min(index, picker.options.length - 1);
  [...$("options").children].forEach((element, i) => element.setAttribute("aria-selected", i === picker.index));
  const element = $("options").children[picker.index];
  $("search").setAttribute("aria-activedescendant", element?.id ?? "");
  element?.scrollIntoView({ block: "nearest" });
}

function choose(option) {
  if (!option) return;
  $("picker").close();
  option.act();
  focusCurrent();
}

// The exact name comes first, then names that start with the query, then those that hold all of its words.
function search(options, query) {
  const wanted = folded(query), words = wanted.split(/\s+/), ranks = [[], [], [], []];
  for (const option of options) {
    const name = (option.folded ??= folded(option.text));
    if (!words.every(word => name.includes(word))) continue;
    ranks[option.text === query ? 0 : name === wanted ? 1 : name.startsWith(wanted) ? 2 : 3].push(option);
  }
  const found = ranks.flat(), more = found.length - MOST_OPTIONS;
  return {
    options: found.slice(0, MOST_OPTIONS),
    note: more > 0 ? `Type to search ${commas(more)} more.` : found.length ? "" : "Nothing matches.",
  };
}

function pickClass(isNew) {
  const item = current, named = [...decisions.values()].map(record => record.label).filter(Boolean);
  const likely = [item.fix, ...item.near.map(index => neighbours[index].given)].filter(name => name && name !== item.given);
  const names = new Set([...likely, ...classes, ...named, ...(item.given === null ? [] : [item.given])]);
  const known = [...names].map(name => ({
    text: name,
    note: name === item.given ? "given" : name === item.fix ? (item.agrees ? "runner-up" : "suggested") : "",
    act: () => decide(item, "label", name),
  }));
  openPicker(isNew ? "Name a new class" : "Pick a class", query => {
    if (isNew && !query) return { options: [], note: "Type its name, and press Enter." };
    const { options, note } = search(known, query);
    if (!query || names.has(query)) return { options, note };
    // Enter alone makes no class out of a slip: not in a search, nor from another spelling of a class.
    const fresh = { text: query, note: "new class", needsChoosing: !isNew, act: () => decide(item, "label", query) };
    if (isNew && options[0]?.folded !== folded(query)) return { options: [fresh, ...options] };
    return { options: [...options, fresh], note: options.length ? note : "No class matches. Press ↓ and Enter to make this one." };
  }, item);
}

function pickTag(isNew) {
  const item = current, on = tagsOn(item), named = [...decisions.values()].flatMap(record => namesIn(record.label));
  const names = new Set([...tagsOffered(item), ...classes, ...named]);
  const known = [...names].map(tag => ({ text: tag, note: on.includes(tag) ? "remove" : "add", act: () => toggle(item, tag) }));
  openPicker(isNew ? "Name a new tag" : "Toggle a tag", query => {
    if (isNew && !query) return { options: [], note: "Type its name, and press Enter." };
    if (query.includes(tagging.separator)) return { options: [], note: `A tag cannot hold "${tagging.separator}".` };
    const found = search(known, query), isKnown = found.options[0]?.folded === folded(query);
    if (!query || isKnown) return found;
    const fresh = { text: query, note: "new tag", needsChoosing: !isNew, act: () => toggle(item, query) };
    return { options: isNew ? [fresh, ...found.options] : [...found.options, fresh] };
  }, item);
}

function pickNumber() {
  const item = current;
  openPicker("Type the right value", query => {
    // A comma is a decimal mark, except where it could as well separate thousands.
    const text = /^[+-]?[1-9]\d{0,2},\d{3}$/.test(query) ? "" : query.replace(",", ".");
    const isNumber = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(text) && Number.isFinite(Number(text));
    if (!isNumber) return { options: [], note: "Type a number such as 1250.5, and press Enter." };
    const label = item.given !== null && Number(text) === Number(item.given) ? item.given : String(Number(text));
    return { options: [{ text: label, act: () => decide(item, "label", label) }] };
  }, item);
}

function pickFilter(title, field, valuesOf) {
  const part = filter.part === "audit" ? null : filter.part, counts = new Map();
  for (const item of items.filter(item => item.part !== "audit" && passes(item, { ...NO_FILTER, part }))) {
    for (const key of valuesOf(item).map(value => JSON.stringify(value))) counts.set(key, (counts.get(key) ?? 0) + isOpen(item));
  }
  const options = [...counts].sort((a, b) => b[1] - a[1]).map(([key, count]) => ({
    text: [JSON.parse(key)].flat().join(" → "),
    note: `${commas(count)} open`,
    act: () => setFilter({ ...NO_FILTER, part, [field]: JSON.parse(key) }),
  }));
  const any = { text: field === "pair" ? "Any pair" : `Any ${noun}`, act: () => setFilter({ [field]: null }) };
  openPicker(title, query => search(query ? options : [any, ...options], query));
}

// ---- Keys and buttons

const parts = [null, ...[...PARTS.keys()].filter(part => items.some(item => item.part === part))];
const setPart = part => setFilter(part === "audit" ? { ...NO_FILTER, part } : { part });
const perRow = () => getComputedStyle($("grid")).gridTemplateColumns.split(" ").length;
const ACTIONS = {
  accept: () => (current?.fix ? decide(current, "label", current.fix) : say("There is no suggestion here. Keep the label, or pick another.")),
  keep: () => (current?.given ? decide(current, "label", current.given) : say("There is no label to keep.")),
  pick: () => current && (numeric ? pickNumber() : (tagging ? pickTag : pickClass)(false)),
  create: () => current && !numeric && (tagging ? pickTag : pickClass)(true),
  drop: () => decide(current, "drop"),
  unsure: () => decide(current, "unsure"),
  undo,
  previous: () => move(-1),
  next: () => move(1),
  up: () => move(-perRow()),
  down: () => move(perRow()),
  byPart: () => setPart(parts[(parts.indexOf(filter.part) + 1) % parts.length]),
  byClass: () => numeric || pickFilter(`Show one ${noun}`, "name", item => [...new Set([item.given, item.fix].flatMap(namesIn))]),
  byPair: () => numeric || pickFilter("Show one pair: given → suggested", "pair", item => (item.given && item.fix ? [[item.given, item.fix]] : [])),
  listen: () => {
    if (current && current !== onStage) drawExample(current); // the overview does not draw the card
    for (const audio of all("#stage audio")) audio.paused ? audio.play().catch(() => {}) : audio.pause();
  },
  review: () => show("review"),
  overview: () => show("overview"),
  save,
  help: () => $("help").showModal(),
  close: () => document.querySelector("dialog[open]").close(),
};
const ANYWHERE = new Map([["r", "review"], ["o", "overview"], ["s", "save"], ["?", "help"]]);
const IN_QUEUE = new Map([
  ["a", "accept"], ["k", "keep"], ["p", "pick"], ["/", "pick"], ["n", "create"], ["d", "drop"], ["u", "unsure"], ["z", "undo"], ["l", "listen"],
  ["f", "byPart"], ["c", "byClass"], ["x", "byPair"], ["arrowleft", "previous"], ["arrowright", "next"],
]);
const IN_GRID = new Map([["arrowup", "up"], ["arrowdown", "down"]]);

// Up to ten classes get a digit each, and classes that are digits get their own.
const areDigits = classes.every(name => /^\d$/.test(name));
const digits = new Map(classes.length > 10 || tagging ? [] : classes.map((name, i) => [areDigits ? name : String((i + 1) % 10), name]));

function onKey(event) {
  if (!items.length || event.altKey || event.isComposing || document.querySelector("dialog[open]")) return;
  if (event.target === $("reviewer")) {
    if (event.key === "Enter" || event.key === "Escape") {
      event.preventDefault();
      focusCurrent();
    }
    return;
  }
  // On a keyboard in another script, a letter counts by its place.
  const isForeign = /^\p{L}$/u.test(event.key) && !/\p{Script=Latin}/u.test(event.key);
  const key = (isForeign ? event.code.replace("Key", "") : event.key).toLowerCase();
  if ((event.ctrlKey || event.metaKey) && (event.shiftKey || (key !== "z" && key !== "s"))) return;
  if (tagging && view === "review" && current && (/^\d$/.test(key) || (key === "enter" && !event.target.closest("button, a")))) {
    event.preventDefault();
    if (event.repeat) return;
    if (key !== "enter") return toggle(current, tagsOffered(current).find((tag, place) => digitOf(tag, place) === key));
    goTo(nextOpen(current) ?? current);
    return announce();
  }
  const action = ANYWHERE.get(key) ?? (view !== "summary" && IN_QUEUE.get(key)) ?? (view === "overview" && IN_GRID.get(key));
  if (!action && (view === "summary" || !digits.has(key))) return;
  event.preventDefault();
  if (event.repeat && !key.startsWith("arrow")) return; // a held key must not decide what nobody saw
  if (action) ACTIONS[action]();
  else decide(current, "label", digits.get(key));
  if (view === "overview" && !document.querySelector("dialog[open]")) focusCurrent();
}

function start() {
  let refresh;
  for (const part of parts) {
    const button = make("button", part ? { "data-part": part } : {},
      make("span", { class: "roomy" }, PARTS.get(part) ?? "All"), make("span", { class: "cramped" }, part ?? "all"), " ",
      make("small", { title: "still open" }));
    button.addEventListener("click", () => setPart(part));
    $("parts").append(button);
  }
  for (const [digit, name] of digits) {
    const key = areDigits ? [] : [make("kbd", {}, digit), " "];
    const button = make("button", { title: name, "aria-keyshortcuts": digit }, ...key, name);
    button.addEventListener("click", () => decide(current, "label", name));
    $("digits").append(button);
  }
  for (const button of all("[data-do]")) button.addEventListener("click", () => ACTIONS[button.dataset.do]());
  for (const link of all("a[href^='#']")) {
    const { item, given, fix } = link.dataset, byPair = { ...NO_FILTER, pair: [given, fix] };
    if (given !== undefined) link.hidden = !items.some(candidate => passes(candidate, byPair));
    link.addEventListener("click", event => {
      event.preventDefault();
      if (item !== undefined) goTo(items[item]);
      if (given !== undefined) setFilter(byPair);
      show(link.hash.slice(1));
    });
  }
  $("search").addEventListener("input", listOptions);
  $("search").addEventListener("keydown", event => {
    if (event.isComposing || !["ArrowDown", "ArrowUp", "Enter"].includes(event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.key === "Enter") choose(picker.options[picker.index]);
    else highlight(Math.max(0, picker.index + (event.key === "ArrowDown" ? 1 : -1)));
  });
  $("reviewer").addEventListener("input", () => store(`${PREFIX}reviewer`, $("reviewer").value));
  addEventListener("keydown", onKey);
  addEventListener("popstate", () => enter(location.hash.slice(1)));
  addEventListener("storage", event => {
    if (event.key === `${PREFIX}probe`) return;
    clearTimeout(refresh); // saving in another tab touches every decision
    refresh = setTimeout(() => {
      readStore();
      draw();
    }, 30);
  });
  addEventListener("beforeunload", event => {
    if ([...unstored.values()].some(record => record && !record.saved)) event.preventDefault();
  });

  if (store(`${PREFIX}probe`, "1")) store(`${PREFIX}probe`, null);
  readStore();
  const remembered = history.state?.filter;
  if (remembered && items.some(item => passes(item, remembered))) filter = remembered;
  $("card").classList.toggle("rows", wide);
  if (wide) $("stage").tabIndex = 0; // it scrolls
  $("top").hidden = $("invitation").hidden = !items.length;
  enter(location.hash.slice(1));
}

start();
