// The review page. Inputs and labels reach the document only as text nodes, never as markup.

const $ = (id) => document.getElementById(id);
// One per tab, so that two tabs never get the same input.
const labeller = crypto.getRandomValues(new Uint32Array(2)).join("-");
const DECISIONS = ["accept", "unfamiliar", "ambiguous", "shifted"];
const MOST_CHOICES = 9;
const POLL_MS = 1500;

let state = null;
let card = null;
let part = "label";
let isBusy = false;
let poll = null;

function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null));
  return node;
}

const words = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const paragraphs = (lines) => lines.map((line) => make("p", {}, line));
const button = (text, work, className = "") =>
  make("button", { type: "button", className, onclick: () => act(work) }, text);

function shown(item) {
  if (item.picture) return make("img", { src: item.picture, alt: "A picture" });
  if (item.sound) return make("audio", { src: item.sound, controls: true });
  return item.text === undefined ? null : make("div", { className: "text" }, item.text);
}

function say(text, hasFailed = false) {
  $("status").textContent = text;
  $("status").className = hasFailed ? "failed" : "";
}

async function call(path, body) {
  // Without any name and password in the page's own address, which fetch refuses.
  const address = new URL(path, location.origin + location.pathname);
  const headers = { "Content-Type": "application/json" };
  const options = body ? { method: "POST", headers, body: JSON.stringify(body) } : {};
  const reply = await fetch(address, options).catch(() => {
    throw new Error("The server does not answer. Try again in a moment.");
  });
  const found = await reply.json();
  if (!reply.ok) throw new Error(found.detail);
  return found;
}

// Runs one action at a time, so that a key pressed twice cannot label an input that was never seen.
async function act(work) {
  if (isBusy) return;
  isBusy = true;
  document.body.ariaBusy = "true";
  try {
    await work();
  } catch (error) {
    say(error.message, true);
  } finally {
    isBusy = false;
    document.body.ariaBusy = "false";
  }
}

// Shows a question, and gives the value of the answer. The first has the focus; Escape gives null.
function ask(title, lines, answers) {
  const dialog = $("question");
  $("question-title").textContent = title;
  $("question-text").replaceChildren(...paragraphs(lines));
  return new Promise((resolve) => {
    let chosen = null;
    const choice = ([text, value, className = ""]) =>
      make("button", { className, onclick: () => ((chosen = value), dialog.close()) }, text);
    $("question-choices").replaceChildren(...answers.map(choice));
    dialog.onclose = () => resolve(chosen);
    dialog.showModal();
  });
}

// Entering a label

// A new class takes this deliberate step. Gives the label to use, or null.
async function confirmNew(typed) {
  const { near } = await call("review/spellings", { label: typed });
  const lines = near.length ? ["These classes are spelt much like it."] : [];
  const answers = near.map((label) => [`Use ${label}`, label]);
  return ask(`Add the class “${typed}”?`, lines, [
    ...answers,
    ["Cancel", null],
    ["Add the class", typed, "main"],
  ]);
}

// Buttons for the likely labels, and a search over the others. `give` gets the label.
function entry(likely, give, isNumbered) {
  const ticked = new Set();
  const choices = make("div", { className: "row choices" });
  const isNumbers = state.form === "numbers";
  const hint = isNumbers ? "Type the value" : `Search${state.can_grow ? ", or name a new class" : ""}`;
  const placeholder = isNumbered ? `${hint}  ( / )` : hint;
  const search = make("input", { className: "search", placeholder, ariaLabel: hint });
  const folded = (label) => String(label).toLowerCase().replaceAll("_", " ");

  async function choose(label) {
    if (label === null) return;
    if (state.form !== "several") return give(label);
    if (!ticked.delete(label)) ticked.add(label);
    search.value = "";
    search.blur();
    draw();
  }

  function draw() {
    const typed = search.value.trim();
    const wanted = folded(typed).split(/\s+/);
    const matches = state.classes
      .filter((label) => wanted.every((word) => folded(label).includes(word)))
      .sort((a, b) => String(a).length - String(b).length);
    const labels = typed ? matches.slice(0, MOST_CHOICES) : [...new Set([...likely, ...ticked])];
    const buttons = labels.map((label, place) => {
      const own = button(String(label), () => choose(label));
      if (isNumbered && !typed && place < MOST_CHOICES) own.prepend(make("kbd", {}, place + 1), " ");
      if (state.form === "several") own.ariaPressed = ticked.has(label);
      return own;
    });
    if (typed && isNumbers) buttons.push(button("Save", () => give(typed)));
    if (typed && state.can_grow && !state.classes.map(String).includes(typed)) {
      buttons.push(button(`New class “${typed}”…`, async () => choose(await confirmNew(typed))));
    }
    if (!typed && state.form === "several") {
      buttons.push(button("Save these", () => give([...ticked]), "main save"));
    }
    choices.replaceChildren(...buttons);
  }

  search.oninput = draw;
  search.onkeydown = (event) => {
    if (event.key === "Escape") search.blur();
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    choices.querySelector("button")?.click();
  };
  search.hidden = !isNumbers && !state.can_grow && likely.length >= state.classes.length;
  draw();
  return make("div", {}, search, choices);
}

async function mark(ids, kind, label = null) {
  // A class that is not in the list has been confirmed by now.
  const body = { labeller, ids, mark: kind, label, new: true };
  try {
    const { marked } = await call("review/mark", body);
    const what = { label: `labelled ${words(label)}`, skip: "skipped", drop: "to be dropped" }[kind];
    say(`${marked === 1 ? "One" : marked} ${what ?? `marked as ${junkWord().toLowerCase()}`}.`);
  } finally {
    await refresh();
  }
}

const junkWord = () => (state.task === "anomaly" ? "Defect" : "Junk");

// The three parts

async function drawLabel() {
  card = await call("review/next", { labeller, source: $("source").value });
  for (const id of ["junk", "skip", "forget"]) $(id).disabled = !card;
  $("junk-word").textContent = junkWord();
  $("lacking").textContent = state.labels_lacking
    ? `The guarantees need at least ${state.labels_lacking} more labels of the random sample.`
    : "";
  if (!card) {
    for (const id of ["origin", "entry", "reason", "neighbours"]) $(id).replaceChildren();
    $("input").replaceChildren("There is nothing to label for now.");
    return true;
  }
  $("origin").textContent = card.is_sampled
    ? "From the random sample. Your label checks the head, and is not trained on."
    : `The head's decision: ${card.decision}.`;
  const map = card.map ? make("img", { src: card.map, alt: "Where it looks unusual" }) : null;
  const hasAnswer = state.task === "answers" || state.form === "numbers";
  const answer = hasAnswer ? make("p", { className: "text" }, `Answer: ${words(card.value)}`) : null;
  $("input").replaceChildren(make("div", {}, shown(card), map, answer));
  const { id } = card;
  $("entry").replaceChildren(entry(card.likely, (label) => mark([id], "label", label), true));
  $("reason").textContent = card.reason;
  $("neighbours").replaceChildren(
    ...card.neighbours.map((row) => {
      const label = row.label === null ? "" : words(row.label);
      const input = shown(row) ?? make("div", { className: "faint" }, `Row ${row.id}`);
      return make("li", {}, make("strong", {}, label), make("div", {}, input));
    }),
  );
}

function topicPanel(topic) {
  const boxes = topic.members.map(({ id }) => make("input", { type: "checkbox", checked: true, value: id }));
  const members = topic.members.map((member, place) => make("label", {}, boxes[place], shown(member)));
  const give = (kind, label) => {
    const ids = boxes.filter((box) => box.checked).map((box) => box.value);
    return ids.length ? mark(ids, kind, label) : say("Tick at least one member.", true);
  };
  const size = topic.size > boxes.length ? `${boxes.length} of ${topic.size}` : topic.size;
  const likely = state.can_grow || state.form === "numbers" ? [] : state.classes.slice(0, MOST_CHOICES);
  return make(
    "div",
    { className: "panel topic" },
    make("h2", {}, [`${size} inputs`, topic.keywords.join(", ")].filter(Boolean).join(": ")),
    entry(likely, (label) => give("label", label), false),
    make("div", { className: "members" }, ...members),
    button(`${junkWord()}, all that are ticked`, () => give("junk")),
  );
}

function suspectPanel(row) {
  const canRelabel = row.suggestion !== null && state.task !== "answers";
  return make(
    "div",
    { className: "panel suspect" },
    shown(row),
    make("p", { className: "faint" }, `Row ${row.row}: ${row.problem}.`),
    make(
      "div",
      { className: "row" },
      button(row.label === null ? "Keep" : `Keep ${words(row.label)}`, () => mark([row.id], "skip")),
      canRelabel ? button(`Make it ${words(row.suggestion)}`, () => mark([row.id], "label", row.suggestion)) : null,
      button("Drop", () => mark([row.id], "drop")),
    ),
  );
}

async function drawTopics() {
  const found = await call("review/topics");
  const fill = (id, panels, none) => {
    const note = make("p", { className: "faint" }, found.is_working ? "Looking…" : none);
    $(id).replaceChildren(...(panels.length && !found.is_working ? panels : [note]));
  };
  fill("groups", found.topics.map(topicPanel), "The refused inputs form no group.");
  fill("suspects", found.suspects.map(suspectPanel), "No training row looks wrong.");
  return found.is_working;
}

function periodRow({ time, hours, counts }) {
  const total = Object.values(counts).reduce((sum, count) => sum + count);
  const form = { month: "short", day: "numeric", ...(hours > 1 ? { timeZone: "UTC" } : { hour: "numeric" }) };
  const pieces = DECISIONS.filter((name) => counts[name]).map((name) => {
    const piece = make("span", { className: name, title: `${name}: ${counts[name]}` });
    piece.style.flex = counts[name];
    return piece;
  });
  const accepted = Math.round((100 * (counts.accept ?? 0)) / total);
  return make(
    "div",
    { className: "period faint" },
    make("span", {}, new Date(1000 * time).toLocaleString([], form)),
    make("div", { className: "bar" }, ...pieces),
    make("span", {}, `${accepted}% of ${total.toLocaleString()}`),
  );
}

function versionRow({ name, time, note }) {
  async function goBack() {
    say("Loading that version…");
    await call("review/rollback", { version: name });
    say(`Version ${name} is live.`);
    await refresh();
  }
  return make(
    "li",
    {},
    make("div", {}, note),
    make("div", { className: "faint" }, `${name}, ${new Date(1000 * time).toLocaleString()}`),
    name === state.version ? make("strong", {}, "Live") : button("Go back to this", goBack),
  );
}

async function drawHealth() {
  $("versions").replaceChildren(...state.versions.map(versionRow));
  $("drift").replaceChildren(...paragraphs(["Testing…"]));
  const found = await call("review/health");
  const legend = DECISIONS.map((name) => make("span", {}, make("span", { className: `swatch ${name}` }), name));
  const periods = found.decisions.length ? found.decisions.map(periodRow) : paragraphs(["No input yet."]);
  $("decisions").replaceChildren(make("div", { className: "row faint" }, ...legend), ...periods);
  $("drift").replaceChildren(...paragraphs(found.drift));
  $("guarantees").replaceChildren(...paragraphs([...found.guarantees, found.sample]));
  $("log").textContent = found.log;
}

// Draws the part that is open. One that returns true is waiting for something, and is drawn again.
async function refresh() {
  clearTimeout(poll);
  const isFirst = state === null;
  state = await call("review/state");
  if (isFirst) {
    const percent = (share) => (share === null ? "" : Number((100 * share).toPrecision(6)));
    $("false-alarm").value = percent(state.rates.false_alarm);
    $("max-error").value = percent(state.rates.max_error);
    $("error-field").hidden = !state.has_errors;
  }
  $("waiting").textContent = state.waiting ? `${state.waiting} label${state.waiting > 1 ? "s" : ""}` : "";
  $("alerts").replaceChildren(...paragraphs(state.alerts));
  for (const tab of document.querySelectorAll("nav button")) {
    tab.ariaCurrent = tab.dataset.part === part;
    $(tab.dataset.part).hidden = tab.dataset.part !== part;
  }
  if (await { label: drawLabel, topics: drawTopics, health: drawHealth }[part]()) {
    const again = () => (isBusy ? (poll = setTimeout(again, POLL_MS)) : act(refresh));
    poll = setTimeout(again, POLL_MS);
  }
}

// Actions

async function apply() {
  say("Fitting a new version beside the live one…");
  const share = (id) => ($(id).value === "" ? null : $(id).value / 100);
  const wanted = { false_alarm: share("false-alarm") ?? undefined, max_error: share("max-error") };
  const offer = await call("review/apply", wanted);
  say("");
  const answers = [["Not now", false], ["Make it live", true, "main"]];
  if (await ask("What would change", [...offer.changes, ...offer.promises], answers)) {
    say("Saving it…");
    const { name } = await call("review/accept", { proposal: offer.proposal });
    say(`Version ${name} is live. Health can take you back.`);
  } else {
    await call("review/discard", {});
    say("Nothing changed. Your labels are kept.");
  }
  await refresh();
}

async function undo() {
  const { undone } = await call("review/undo", { labeller });
  say(undone === 1 ? "Undone." : `Undone, for ${undone} inputs.`);
  await refresh();
}

async function forget() {
  const lines = ["It is removed from the log and from every version. This cannot be undone."];
  if (!(await ask("Forget this input?", lines, [["Cancel", false], ["Forget it", true]]))) return;
  say("Forgetting…");
  await call("forget", { ids: [card.id] });
  say("Forgotten.");
  await refresh();
}

const actions = {
  apply,
  undo,
  forget,
  junk: () => mark([card.id], "junk"),
  skip: () => mark([card.id], "skip"),
};
for (const [id, work] of Object.entries(actions)) $(id).onclick = () => act(work);
for (const tab of document.querySelectorAll("nav button")) {
  tab.onclick = () => act(() => ((part = tab.dataset.part), refresh()));
}
$("source").onchange = () => act(refresh);

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input:not([type=checkbox]), select");
  const isChord = event.ctrlKey || event.metaKey || event.altKey;
  if (isTyping || isChord || event.repeat || $("question").open) return;
  const anywhere = {
    l: "[data-part=label]",
    t: "[data-part=topics]",
    h: "[data-part=health]",
    a: "#apply",
    u: "#undo",
  };
  const labelling = { j: "#junk", s: "#skip", "/": "#entry .search" };
  if (event.target === document.body) labelling.enter = "#entry .save";
  if (/^[1-9]$/.test(event.key)) labelling[event.key] = `#entry button:has(kbd):nth-child(${event.key})`;
  const selector = { ...anywhere, ...(part === "label" ? labelling : {}) }[event.key.toLowerCase()];
  const target = selector && document.querySelector(selector);
  if (!target) return;
  event.preventDefault();
  if (target.matches("input")) target.focus();
  else target.click();
});

act(refresh);
