// The enlarged view of one counterfactual.
import { data, formatMetric, rows } from "./data.js";
import { byId, createElement, createText } from "./dom.js";
import { selectRows } from "./selection.js";
import { getState, setState } from "./state.js";
import { createColorbar, createImage, createMapTiles, createTile, createWarnings, formatRowTitle } from "./tiles.js";

function createBlendTile(row) {
  const overlay = createImage(row.image, "Counterfactual", row.reference.size);
  const slider = createElement("input", { id: "blend", type: "range", value: 50, ariaLabel: "From reference to counterfactual" });
  slider.oninput = () => (overlay.style.opacity = slider.value / 100);
  slider.oninput();
  const background = createImage(row.reference.image, "Reference", row.reference.size);
  const figure = createTile(createElement("div", { className: "stack" }, background, overlay), "blend");
  figure.append(slider);
  return figure;
}

export function renderDetail() {
  const [dialog, row] = [byId("detail"), getState("open") === "" ? null : rows[Number(getState("open"))]];
  if (!row) return dialog.close();
  const { size, image, input } = row.reference;
  const metricRows = Object.keys(row.values).map((name) => {
    const { heading } = data.metrics[name];
    const cells = [formatMetric(row, name), data.glossary[heading]].map((content) => createText("td", content));
    return createElement("tr", {}, createText("th", heading), ...cells);
  });
  byId("detail-title").textContent = `${input}: ${formatRowTitle(row)}`;
  byId("detail-body").replaceChildren(
    createText("p", data.glossary[row.series] || ""),
    createElement(
      "div",
      { className: "tiles" },
      createTile(createImage(image, "Reference", size), `reference: ${row.source}${row.label ? `, label: ${row.label}` : ""}`),
      createTile(createImage(row.image, "Counterfactual", size), `counterfactual: ${row.target}, ${row.output}`),
      ...createMapTiles(row),
      createBlendTile(row),
    ),
    createElement("footer", {}, ...createWarnings(row)),
    createElement("div", { className: "legend" }, ...["change", ...(row.attribution ? ["attribution"] : [])].map(createColorbar)),
    createElement("table", {}, ...metricRows),
  );
  if (!dialog.open) dialog.showModal();
}

export function stepDetail(offset) {
  const selectedRows = selectRows().flatMap(([, referenceRows]) => referenceRows);
  const next = selectedRows[selectedRows.indexOf(rows[Number(getState("open"))]) + offset];
  if (next) setState({ open: next.id }, true);
}
