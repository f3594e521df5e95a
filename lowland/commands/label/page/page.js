"use strict";
// Names of files and classes reach the page only through textContent, so they stay text.

const OTHER = "other";
const CLASS_KEYS = "1234567890abcdefghijklmnpqrtvwxyz"; // o, s and u are taken
const token = new URLSearchParams(location.search).get("token");
const tab = String(Math.random()); // by which the server knows whose change to undo
const TIME_TO_SEE = 700; // ms, for what appears while the user may be about to press a key or click again
const $ = id => document.getElementById(id);

let view = null; // what the server said last
let grid = { name: "", labeled: false, tiles: [], count: 0 }; // the images in the grid, and what they were loaded for
let pollFailed = false;
let busy = false; // a change is on its way, so the next image has not been seen yet
let changes = 0;
let unseen = 0; // how many newly shown images the user cannot have seen yet
let noticeTimer;
const selected = new Set();

function address(path, parameters = {}) {
  return `${path}?${new URLSearchParams({ ...parameters, token, tab })}`;
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function percent(share) {
  return `${Math.round(100 * share)}%`;
}

function showError(text) {
  $("error").textContent = text;
  $("error").hidden = !text;
}

function tell(text) {
  $("notice").textContent = text;
  $("notice").hidden = !text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => ($("notice").hidden = true), 6000);
}

// Keeps labels from these images until they have been on screen for a moment.
async function letSee(images) {
  unseen += 1;
  await Promise.allSettled(images.map(image => image.decode()));
  setTimeout(() => (unseen -= 1), TIME_TO_SEE);
}

function isTooEarly() {
  if (busy || unseen) tell("That came before the images were shown, and was ignored.");
  return busy || unseen;
}

async function ask(url, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(url, options).catch(() => null);
  if (response?.ok) return response.json();
  if (response?.status === 400) throw new Error((await response.json()).error);
  throw new Error("The server is gone. Your labels so far are saved. Give the same command again, and open its new address.");
}

async function change(path, body = {}) {
  if (busy) return !isTooEarly();
  busy = true;
  changes += 1;
  try {
    render(await ask(address(path), body));
    showError(view.fault);
    if (view.notice) tell(view.notice);
    await ($("grid").hidden ? $("image").decode().catch(() => {}) : null);
    return true;
  } catch (error) {
    showError(error.message);
    return false;
  } finally {
    busy = false;
  }
}

async function poll() {
  const before = changes;
  try {
    const latest = await ask(address("/state"));
    const fault = view?.fault;
    if (!busy && changes === before) { // or it would be older than what is shown
      const movesOn = view && $("grid").hidden && view.image?.number !== latest.image?.number;
      render(latest);
      if (movesOn) letSee([$("image")]);
    }
    if (latest.fault !== fault || pollFailed) showError(latest.fault);
    pollFailed = false;
  } catch (error) {
    pollFailed = true;
    showError(error.message);
  }
  setTimeout(poll, 500);
}

// Labels the selected images or, if there are none, the large one. The empty label skips it.
async function label(name) {
  const large = $("grid").hidden && view.image ? [view.image.number] : [];
  const images = selected.size ? [...selected] : large;
  if (!images.length || isTooEarly()) return;
  const labeled = [...view.doubted, ...($("grid").hidden ? [] : grid.tiles)].filter(each => each.label !== null);
  const seen = Object.fromEntries(labeled.filter(each => selected.has(each.number)).map(each => [each.number, each.label]));
  if (!(await change("/label", { images, label: name, seen }))) return;
  selected.clear();
  const left = grid.tiles.filter(tile => !images.includes(tile.number) || tile.label === name);
  grid.count -= grid.tiles.length - left.length;
  grid.tiles = left;
  if ($("grid").hidden || grid.tiles.length) render(view);
  else await loadGrid();
}

async function confirmGrid() {
  if (grid.labeled || selected.size || isTooEarly() || !grid.tiles.length) return;
  if (await change("/label", { images: grid.tiles.map(tile => tile.number), label: grid.name })) await loadGrid();
}

async function loadGrid(name = grid.name) {
  const names = view.classes.map(each => each.name);
  const kind = $("grid-kind").value;
  const asked = { name: names.includes(name) ? name : names[0], labeled: kind !== "false", skipped: kind === "skipped", tiles: [], count: 0 };
  grid = asked;
  selected.clear();
  render(view);
  try {
    const found = await ask(address("/grid", { name: asked.skipped ? "" : asked.name, labeled: asked.labeled }));
    if (grid !== asked) return; // the user has chosen another class since
    Object.assign(grid, { tiles: found.images, count: found.count });
    render(view);
    if (!grid.labeled) letSee([...$("tiles").querySelectorAll("img")]);
  } catch (error) {
    showError(error.message);
  }
}

async function undo() {
  if (await change("/undo") && !$("grid").hidden) await loadGrid();
}

async function rename(old) {
  const name = prompt(`A new name for ${old}. The name of another class merges the two.`, old)?.trim();
  if (!name || name === old) return;
  if (view.classes.some(each => each.name === name) && !confirm(`Give all images of ${old} the label ${name}?`)) return;
  if (await change("/class", { name, old }) && !$("grid").hidden) await loadGrid(name);
}

async function remove(old) {
  if (await change("/class", { name: "", old }) && !$("grid").hidden) await loadGrid();
}

function accept() {
  if (!$("grid").hidden) confirmGrid();
  else if (!$("accept").disabled) label(view.image.guess);
}

function show(asGrid) {
  $("grid").hidden = !asGrid;
  $("show-one").setAttribute("aria-pressed", !asGrid);
  $("show-grid").setAttribute("aria-pressed", asGrid);
  selected.clear();
  if (asGrid) loadGrid();
  else render(view);
}

function keyOf(name, place) {
  return name === OTHER ? "o" : CLASS_KEYS[place] ?? "";
}

// Makes a list's children anew only when their content has changed, so that a click or the focus is not lost.
function fill(id, content, make) {
  const text = JSON.stringify(content);
  if ($(id).dataset.content === text) return;
  $(id).dataset.content = text;
  $(id).replaceChildren(...content.map(make));
}

function tile({ number, name, caption, isGuess }) {
  const image = element("img", { src: address(`/image/small/${number}`), alt: name, loading: isGuess ? "eager" : "lazy" });
  const button = element("button", { className: "tile", title: name }, image, element("small", { textContent: caption }));
  button.dataset.number = number;
  button.onclick = () => {
    if (!selected.delete(number)) selected.add(number);
    render(view);
  };
  return button;
}

function classRow({ name, count, guessed }, place) {
  const key = element("kbd", { textContent: keyOf(name, place).toUpperCase() });
  const button = element("button", { className: guessed ? "class guessed" : "class", onclick: () => label(name) });
  button.append(key, element("span", { textContent: name }), element("small", { textContent: count }));
  const renaming = element("button", { className: "rename", textContent: "Rename", title: "Rename this class, or merge it into another", onclick: () => rename(name) });
  const removing = element("button", { className: "remove", textContent: "Remove", onclick: () => remove(name) });
  renaming.style.visibility = name === OTHER ? "hidden" : "";
  removing.style.visibility = name === OTHER || count ? "hidden" : "";
  return element("li", {}, button, renaming, removing);
}

function renderImage({ image, classes }) {
  const isLarge = $("grid").hidden;
  $("one").hidden = !isLarge || !image;
  $("finished").hidden = !isLarge || Boolean(image);
  const guess = isLarge && classes.some(each => each.name === image?.guess) ? image.guess : null;
  $("accept").disabled = guess === null || selected.size > 0;
  $("guess").textContent = guess === null ? "No guess yet" : `Yes, ${guess}`;
  fill("classes", classes.map(each => ({ ...each, guessed: each.name === guess })), classRow);
  if (!image) return;
  const source = address(`/image/large/${image.number}`);
  if ($("image").getAttribute("src") !== source) $("image").src = source;
  $("name").textContent = image.name;
  $("picked").textContent = `Picked ${image.picked}`;
}

function renderTiles({ classes, doubted }) {
  const { tiles } = grid;
  fill("grid-class", classes.map(each => each.name), name => element("option", { value: name, textContent: name }));
  if (document.activeElement !== $("grid-class")) $("grid-class").value = grid.name;
  fill("tiles", tiles.map(({ number, name }) => ({ number, name, caption: "", isGuess: !grid.labeled })), tile);
  const kind = grid.skipped ? "Images that you skipped" : grid.labeled ? "Images that you gave this label" : "Unlabeled images that the model takes for this class";
  $("grid-note").textContent = `${kind}: ${grid.count}. To change some, click them, and press their class.`;
  $("grid-class").hidden = Boolean(grid.skipped);
  $("skip-tiles").disabled = !selected.size;
  $("confirm").hidden = grid.labeled;
  $("confirm").disabled = !tiles.length || selected.size > 0;
  $("confirm").textContent = `Confirm these ${tiles.length} as ${grid.name}`;

  $("doubts").hidden = !doubted.length;
  const captioned = ({ number, name, label, guess }) => ({ number, name, caption: `${label}, or ${guess}?` });
  fill("doubted", doubted.map(captioned), tile);
  const shown = new Set([...doubted, ...($("grid").hidden ? [] : tiles)].map(each => each.number));
  for (const number of selected) if (!shown.has(number)) selected.delete(number);
  for (const each of document.querySelectorAll(".tile")) each.setAttribute("aria-pressed", selected.has(Number(each.dataset.number)));
}

function renderStatus({ accuracy, classes, skipped, images, embedded, unreadable, fitting, training, runs, can_undo }) {
  $("undo").disabled = !can_undo;
  $("accuracy").textContent = accuracy
    ? `${percent(accuracy.share)}, on ${accuracy.on}. Its 95% interval is ${percent(accuracy.low)} to ${percent(accuracy.high)}.`
    : "Unknown until more of the random images have a label.";
  const labeled = classes.reduce((sum, each) => sum + each.count, 0);
  $("progress").textContent = [
    `${labeled} labeled and ${skipped} skipped, of ${images.toLocaleString("en")} images.`,
    unreadable ? `${unreadable} cannot be read.` : "",
    embedded + unreadable < images ? `The model has seen ${embedded.toLocaleString("en")} so far.` : "",
    fitting ? "Fitting…" : "",
  ].join(" ").trim();
  $("train").disabled = training.state === "running" || !labeled;
  $("training").textContent = {
    idle: "",
    running: `Training into ${training.run}…`,
    done: `The run is in ${training.run}\n${training.text}`,
    failed: `Training failed. ${training.text}`,
  }[training.state];
  $("runs").textContent = runs.length ? `Runs on these labels, the latest first: ${runs.join(", ")}.` : "";
}

function render(latest) {
  view = latest;
  renderTiles(view);
  renderImage(view);
  renderStatus(view);
}

document.addEventListener("keydown", event => {
  const isTyping = event.target.matches("input, select");
  if (!view || isTyping || event.repeat || event.altKey || event.ctrlKey || event.metaKey) return;
  const key = event.key.toLowerCase();
  const named = view.classes.find((each, place) => keyOf(each.name, place) === key);
  if (key === "enter" && !event.target.matches("button")) accept();
  else if (key === "u" || key === "backspace") undo();
  else if (key === "s") label("");
  else if (named) label(named.name);
  else return;
  event.preventDefault();
});

// The second click of a double click would reach the next image.
document.addEventListener("click", event => {
  if (event.detail < 2 || !event.target.closest("#accept, #skip, #confirm, .class")) return;
  event.stopPropagation();
  tell("That was a double click, whose second half was ignored.");
}, true);

// A control that was clicked gives the keys back, so that Enter does not press it again.
document.addEventListener("click", event => event.detail && event.target.closest("button")?.blur());

$("accept").onclick = $("confirm").onclick = accept;
$("skip").onclick = $("skip-tiles").onclick = () => label("");
$("undo").onclick = undo;
$("train").onclick = () => change("/train");
$("show-one").onclick = () => show(false);
$("show-grid").onclick = () => show(true);
$("grid-class").onchange = $("grid-kind").onchange = event => {
  const name = $("grid-class").value;
  event.target.blur();
  loadGrid(name);
};
$("add").onsubmit = async event => {
  event.preventDefault();
  if (!(await change("/class", { name: $("new-class").value }))) return;
  $("new-class").value = "";
  $("new-class").blur();
};
poll();
