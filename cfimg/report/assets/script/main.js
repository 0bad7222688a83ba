// The controls and keyboard shortcuts, which only write to the state.
import { data, rows } from "./data.js";
import { renderDetail, stepDetail } from "./detail.js";
import { byId, createElement, createText } from "./dom.js";
import { renderGallery, stepPage } from "./gallery.js";
import { buildOverview, renderTables } from "./overview.js";
import { FILTERS } from "./selection.js";
import { addStateListener, getState, setState } from "./state.js";
import { createColorbar } from "./tiles.js";

function addSelect(id, title, defaultText, options) {
  const select = createElement("select", { id, onchange: () => setState({ [id]: select.value, page: "" }) });
  select.append(...[["", defaultText], ...options].map(([value, textContent]) => createElement("option", { value, textContent })));
  byId("filters").append(createElement("label", { hidden: !options.length }, title, select));
}

function stepAlpha(offset) {
  const option = byId("alpha").options[byId("alpha").selectedIndex + offset];
  if (option) setState({ alpha: option.value, page: "" });
}

function renderControls() {
  for (const control of document.querySelectorAll("#controls select, #search")) {
    if (control.value !== getState(control.id)) control.value = getState(control.id);
  }
  byId("toggle").ariaPressed = Boolean(getState("toggle"));
}

for (const [id, [title, getValues]] of Object.entries(FILTERS)) {
  const values = [...new Set(rows.flatMap(getValues))];
  if (id === "alpha") values.sort((a, b) => a - b);
  else if (id !== "series") values.sort(new Intl.Collator("en", { numeric: true }).compare);
  addSelect(id, title, "all", values.map((value) => [value, value]));
}
addSelect("sort", "Sort by", "input", Object.entries(data.metrics).map(([name, { heading }]) => [name, heading]));
addSelect("order", "", "ascending", [["descending", "descending"]]);
byId("search").oninput = () => setState({ search: byId("search").value, page: "" }, true);
byId("browser").hidden = !rows.length;
byId("legend").prepend(createColorbar("change"), createColorbar("attribution"));
for (const flag of new Set(rows.flatMap((row) => row.flags))) {
  byId("legend").append(createElement("p", {}, createText("span", flag, "flag"), " ", data.glossary[flag]));
}
byId("close").onclick = byId("detail").oncancel = () => setState({ open: "" });

const KEY_BINDINGS = {
  f: (byId("toggle").onclick = () => setState({ toggle: getState("toggle") ? "" : "all" }, true)),
  p: (byId("previous").onclick = () => (getState("open") ? stepDetail(-1) : stepPage(-1))),
  n: (byId("next").onclick = () => (getState("open") ? stepDetail(1) : stepPage(1))),
  "[": () => stepAlpha(-1),
  "]": () => stepAlpha(1),
};
document.onkeydown = (event) => {
  const action = KEY_BINDINGS[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey || event.target.id === "search") return;
  event.preventDefault(); // otherwise a focused <select> jumps to that letter
  action();
};

buildOverview();
for (const render of [renderControls, renderTables, renderGallery, renderDetail]) {
  addStateListener(render);
  render();
}
