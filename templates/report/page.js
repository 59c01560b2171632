// Adds filters, keyboard navigation and copy buttons. The page is readable without this script.
"use strict";

const form = document.getElementById("_filters");
const grid = document.getElementById("_grid");
const rows = [...grid.tBodies[0].rows];
const tiles = new Map([...grid.querySelectorAll(".tile")].map((tile) => [tile.hash, tile]));
const ARROW_STEPS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
let openTile = null;

function searchPattern(word) {
  const literal = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  // A search for 2.8 must not find 12.8.
  return new RegExp((/^\d/.test(word) ? "(^|[^\\d.])" : "") + literal, "i");
}

// Returns a function that says whether a tile passes the chosen filters.
function createMatcher(choices) {
  const words = choices.get("text").split(/[\s,]+/).filter(Boolean).map(searchPattern);
  const outcomes = choices.getAll("outcome");
  const changes = choices.getAll("change");
  const among = (wanted, value) => !wanted.length || wanted.includes(value);
  return ({ dataset }) =>
    among(outcomes, dataset.outcome) &&
    among(changes, dataset.change) &&
    words.every((word) => word.test(dataset.text));
}

function applyFilters() {
  const choices = new FormData(form);
  const matches = createMatcher(choices);
  const column = Number(choices.get("column"));
  for (const row of grid.rows) {
    [...row.cells].forEach((slot, index) => {
      slot.hidden = column > 0 && index > 0 && index !== column;
    });
  }
  let shown = 0;
  for (const row of rows) {
    const before = shown;
    for (const tile of row.querySelectorAll(".tile")) {
      const wanted = !tile.parentNode.hidden && matches(tile);
      tile.classList.toggle("unmatched", !wanted);
      if (wanted) shown += 1;
    }
    row.hidden = shown === before;
  }
  document.getElementById("_shown").textContent = `${shown} of ${tiles.size} cells`;
  document.getElementById("_nothing").hidden = shown > 0;
}

async function copyCommand(command, button) {
  getSelection().selectAllChildren(command);
  // The Clipboard API exists only on a secure page, and the browser may still refuse it.
  const done = await navigator.clipboard?.writeText(command.textContent).then(() => true, () => false);
  button.textContent = done || document.execCommand("copy") ? "Copied" : "Selected";
  setTimeout(() => { button.textContent = "Copy"; }, 2000);
}

function addCopyButton(command) {
  const box = Object.assign(document.createElement("div"), { className: "copyable" });
  const button = Object.assign(document.createElement("button"), { textContent: "Copy" });
  button.addEventListener("click", () => copyCommand(command, button));
  command.replaceWith(box);
  box.append(command, button);
}

// Marks and focuses the cell that the URL's fragment names. CSS shows its panel.
function showLinkedCell() {
  const previousTile = openTile;
  openTile = tiles.get(location.hash);
  previousTile?.removeAttribute("aria-current");
  document.querySelector("main").classList.toggle("aside", Boolean(openTile));
  if (!openTile) {
    previousTile?.focus();
    return;
  }
  openTile.setAttribute("aria-current", "true");
  openTile.scrollIntoView({ block: "nearest", inline: "nearest" });
  const section = document.getElementById(location.hash.slice(1));
  section.querySelectorAll(":scope > .command").forEach(addCopyButton);
  section.querySelectorAll("pre").forEach((text) => { text.scrollTop = text.scrollHeight; });
  section.focus();
}

// Moves the focus to the next visible tile in the direction of an arrow key.
function moveFocus(event) {
  const slot = event.target.closest("td");
  if (!slot || !ARROW_STEPS[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const [down, right] = ARROW_STEPS[event.key];
  let y = slot.parentNode.sectionRowIndex + down;
  let x = slot.cellIndex + right;
  while (rows[y]?.cells[x]) {
    const tile = rows[y].cells[x].querySelector(".tile:not(.unmatched)");
    if (tile) return tile.focus();
    y += down;
    x += right;
  }
}

form.addEventListener("input", applyFilters);
form.addEventListener("reset", () => setTimeout(applyFilters));
form.addEventListener("submit", (event) => event.preventDefault());
grid.addEventListener("keydown", moveFocus);
addEventListener("hashchange", showLinkedCell);
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && openTile) location.hash = "_";
});
form.querySelectorAll(".scripted").forEach((part) => { part.hidden = false; });
applyFilters();
showLinkedCell();
