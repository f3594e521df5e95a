"use strict";
// Names of files and classes reach the page only through textContent, so they stay text.

const OTHER = "other";
const CLASS_KEYS = "1234567890abcdefghijklmnpqrtvwxyz"; // o, s and u are taken
const token = new URLSearchParams(location.search).get("token");
const $ = id => document.getElementById(id);

let view = null; // what the server said last
let grid = { name: "", labeled: false, tiles: [] }; // the images in the grid, and what they were loaded for
let pollFailed = false;
let busy = false; // a change is on its way, so the next image has not been seen yet
let changes = 0;
const selected = new Set();

function address(path, parameters = {}) {
  return `${path}?${new URLSearchParams({ ...parameters, token })}`;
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

async function ask(url, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(url, options).catch(() => null);
  if (response?.ok) return response.json();
  if (response?.status === 400) throw new Error((await response.json()).error);
  throw new Error("The server is gone. Your labels so far are saved. Give the same command again, and open its new address.");
}

async function change(path, body = {}) {
  if (busy) return false;
  busy = true;
  changes += 1;
  try {
    render(await ask(address(path), body));
    showError(view.fault);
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
    if (!busy && changes === before) render(latest); // or it would be older than what is shown
    if (latest.fault || pollFailed) showError(latest.fault);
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
  if (!images.length || !(await change("/label", { images, label: name }))) return;
  selected.clear();
  if (!(grid.labeled && name === grid.name)) grid.tiles = grid.tiles.filter(tile => !images.includes(tile.number));
  if ($("grid").hidden || grid.tiles.length) render(view);
  else await loadGrid();
}

async function confirmGrid() {
  if (grid.labeled || selected.size || !grid.tiles.length) return;
  if (await change("/label", { images: grid.tiles.map(tile => tile.number), label: grid.name })) await loadGrid();
}

async function loadGrid(name = grid.name) {
  const names = view.classes.map(each => each.name);
  const asked = { name: names.includes(name) ? name : names[0], labeled: $("grid-kind").value === "true", tiles: [] };
  grid = asked;
  selected.clear();
  render(view);
  try {
    const found = await ask(address("/grid", { name: asked.name, labeled: asked.labeled }));
    if (grid !== asked) return; // the user has chosen another class since
    grid.tiles = found.images;
    const count = grid.labeled ? `Images that you gave this label: ${found.count}.` : `Unlabeled images that the model takes for this class: ${found.count}.`;
    $("grid-note").textContent = `${count} Click any that are wrong, and press their class, or S to skip them.`;
    render(view);
  } catch (error) {
    showError(error.message);
  }
}

async function undo() {
  if (await change("/undo") && !$("grid").hidden) await loadGrid();
}

async function rename(old) {
  const name = prompt(`A new name for ${old}`, old);
  if (name && name !== old && await change("/class", { name, old }) && !$("grid").hidden) await loadGrid(name);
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

function tile({ number, name, caption }) {
  const image = element("img", { src: address(`/image/small/${number}`), alt: name, loading: "lazy" });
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
  const renaming = element("button", { className: "rename", textContent: "Rename", onclick: () => rename(name) });
  renaming.style.visibility = name === OTHER ? "hidden" : "";
  return element("li", {}, button, renaming);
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
  fill("tiles", tiles.map(({ number, name }) => ({ number, name, caption: "" })), tile);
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

function renderStatus({ accuracy, classes, skipped, images, embedded, unreadable, fitting, training, can_undo }) {
  $("undo").disabled = !can_undo;
  $("accuracy").textContent = accuracy
    ? `${percent(accuracy.share)}, on ${accuracy.images} random images. Its 95% interval is ${percent(accuracy.low)} to ${percent(accuracy.high)}.`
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

// A control that was clicked gives the keys back, so that Enter does not press it again.
document.addEventListener("click", event => event.detail && event.target.closest("button")?.blur());

$("accept").onclick = $("confirm").onclick = accept;
$("skip").onclick = () => label("");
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
