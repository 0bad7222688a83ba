// The top of the page: the run's metadata, the verdicts, and the tables with their glossaries.
import { data } from "./data.js";
import { byId, createElement, createText } from "./dom.js";
import { getState, setState } from "./state.js";

const createDefinition = ([term, definition]) => createElement("p", {}, createText("strong", term), " ", definition);

// Numbers are compared by value, and empty cells sort last.
function compareCells(a, b, sign) {
  if (!a || !b) return !a - !b;
  const difference = parseFloat(a) - parseFloat(b);
  return sign * (Number.isNaN(difference) ? a.localeCompare(b) : difference);
}

function renderTable(name) {
  const [headings, ...body] = data[name];
  const order = getState(name);
  const sign = order.startsWith("-") ? -1 : 1;
  const column = headings.indexOf(sign < 0 ? order.slice(1) : order);
  const tableRows = body.map((cells, index) => [cells, (name === "summary" && data.rowClasses[index]) || ""]);
  if (column >= 0) tableRows.sort(([a], [b]) => compareCells(a[column], b[column], sign));
  headings.forEach((_, index) => {
    byId(name).tHead.rows[0].cells[index].ariaSort = index === column ? ["descending", "ascending"][Number(sign > 0)] : "none";
  });
  const createCell = (content) => createText("td", content, content.length > 30 ? "long" : "");
  const createRow = ([cells, className]) => createElement("tr", { className }, ...cells.map(createCell));
  byId(name).tBodies[0].replaceChildren(...tableRows.map(createRow));
}

function buildTable(name) {
  const [headings, ...body] = data[name];
  const createHeading = (textContent) => {
    const onclick = () => setState({ [name]: getState(name) === textContent ? `-${textContent}` : textContent }, true);
    return createElement("th", {}, createElement("button", { textContent, onclick, title: data.glossary[textContent] || "" }));
  };
  byId(name).append(createElement("thead", {}, createElement("tr", {}, ...headings.map(createHeading))), createElement("tbody"));
  const entries = headings.filter((term) => data.glossary[term]).map((term) => createDefinition([term, data.glossary[term]]));
  if (body.flat().some((cell) => /% \(\d+–\d+\)$/.test(cell))) entries.push(createText("p", data.intervalNote));
  byId(name).parentNode.after(createElement("div", { className: "glossary" }, ...entries));
}

const TABLES = ["verdicts", "summary"].filter((name) => data[name].length);
export const renderTables = () => TABLES.forEach(renderTable);

export function buildOverview() {
  document.title = byId("title").textContent = data.title;
  byId("metadata").append(...Object.entries(data.metadata).map(createDefinition));
  byId("notes").append(...data.notes.map((note) => createText("p", note)));
  for (const [title, description, verdict] of data.methods) {
    const children = [createText("strong", title), createText("p", verdict), createText("p", description, "muted")];
    byId("methods").append(createElement("div", {}, ...children));
  }
  TABLES.forEach(buildTable);
  if (data.plot) Object.assign(byId("plot"), { src: `data:image/png;base64,${data.plot}`, hidden: false });
}
