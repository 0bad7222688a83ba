// The data that page.py embeds. Each row gets its reference, and an id for use in the URL.
import { byId } from "./dom.js";

export const data = JSON.parse(byId("data").textContent);
export const rows = [];
for (const reference of data.references) {
  for (const row of reference.rows) rows.push(Object.assign(row, { reference, id: rows.length }));
}

export const getImageUrl = (index) => `data:image/png;base64,${data.images[index]}`;
export const decodeBase64 = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));

export function formatMetric(row, name) {
  const { percent, digits } = data.metrics[name];
  return percent ? `${(100 * row.values[name]).toFixed(digits)}%` : row.values[name].toFixed(digits);
}
