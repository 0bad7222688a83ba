// One page of references, each with its counterfactuals.
import { data, getImageUrl } from "./data.js";
import { byId, createElement, createText } from "./dom.js";
import { PAGE_SIZE, getPageCount, getPageNumber, selectRows } from "./selection.js";
import { getState, setState } from "./state.js";
import { createImage, createMapTiles, createTile, createWarnings, formatRowTitle } from "./tiles.js";

let renderedKey = null;

function createToggleTile(row) {
  const image = createElement("img", row.reference.size);
  const button = createElement("button", { type: "button", className: "toggle" }, image);
  const figure = createTile(button, "");
  button.setPressed = (showsReference) => {
    button.ariaPressed = showsReference;
    image.src = getImageUrl(showsReference ? row.reference.image : row.image);
    image.alt = `${showsReference ? "Reference" : "Counterfactual"}; press to toggle`;
    figure.lastChild.textContent = showsReference ? `${row.source}\nreference` : `${row.target}\n${row.output}`;
  };
  button.onclick = () => button.setPressed(button.ariaPressed !== "true");
  return figure;
}

function createCard(row) {
  const title = createElement("h3", { textContent: formatRowTitle(row), title: data.glossary[row.series] || "" });
  const button = createElement("button", { className: "enlarge", onclick: () => setState({ open: row.id }) }, "enlarge");
  return createElement(
    "div",
    { className: row.valid ? "card" : "card failed" },
    createElement("header", {}, title, button),
    createElement("div", { className: "tiles" }, createToggleTile(row), ...createMapTiles(row)),
    createElement("footer", {}, ...createWarnings(row)),
  );
}

function createSection([reference, referenceRows]) {
  const { source, label } = referenceRows[0];
  const tile = createTile(createImage(reference.image, "Reference", reference.size), label ? `${source}\nlabel: ${label}` : source);
  const referenceCard = createElement("div", { className: "card" }, createElement("header", {}, createText("h3", "Reference")), tile);
  const cards = createElement("div", { className: "cards" }, ...referenceRows.map(createCard));
  const strip = createElement("div", { className: "strip" }, referenceCard, cards);
  return createElement("section", { className: "reference" }, createText("h2", reference.input), strip);
}

export function renderGallery() {
  const groups = selectRows();
  const page = getPageNumber(groups);
  const start = (page - 1) * PAGE_SIZE;
  const pageGroups = groups.slice(start, start + PAGE_SIZE);
  const key = `${pageGroups.map(([, referenceRows]) => referenceRows.map((row) => row.id))}`;
  if (key !== renderedKey) byId("gallery").replaceChildren(...pageGroups.map(createSection));
  renderedKey = key;
  for (const button of document.querySelectorAll("button.toggle")) button.setPressed(Boolean(getState("toggle")));
  byId("page-range").textContent = groups.length ? `${start + 1}–${start + pageGroups.length} of ${groups.length}` : "No matches";
  byId("previous").ariaDisabled = page === 1;
  byId("next").ariaDisabled = page === getPageCount(groups);
}

export function stepPage(offset) {
  const groups = selectRows();
  const page = getPageNumber(groups) + offset;
  if (page < 1 || page > getPageCount(groups)) return;
  setState({ page });
  window.scrollTo(0, Math.min(window.scrollY, byId("browser").offsetTop));
}
