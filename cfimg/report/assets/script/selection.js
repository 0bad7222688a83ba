// Filtering, sorting and pagination of the rows.
import { data } from "./data.js";
import { getState } from "./state.js";

export const PAGE_SIZE = 20;
const toValueList = (value) => (value === undefined || value === null || value === "" ? [] : [`${value}`]);

// Each filter's title, and a function that returns a row's values for it.
export const FILTERS = {
  source: ["From", (row) => [row.source]],
  target: ["To", (row) => [row.target]],
  label: ["True label", (row) => toValueList(row.label)],
  series: ["Method", (row) => [row.series]],
  alpha: ["α", (row) => toValueList(row.alpha)],
  validity: ["Validity", (row) => [row.valid ? "valid" : "not valid"]],
  oracle: ["Oracle", (row) => toValueList(["disagrees", "agrees"][row.values.oracle])],
  flag: ["Flag", (row) => (row.flags.length ? row.flags : ["none"])],
};

// Return [reference, matching rows] pairs. References are sorted by their first row.
export function selectRows() {
  const activeFilters = Object.keys(FILTERS).map((key) => [FILTERS[key][1], getState(key)]).filter(([, value]) => value);
  const [search, metric, sign] = [getState("search").toLowerCase(), getState("sort"), getState("order") ? -1 : 1];
  const isMatch = (row) => activeFilters.every(([getValues, value]) => getValues(row).includes(value));
  const groups = data.references
    .filter((reference) => reference.input.toLowerCase().includes(search))
    .map((reference) => [reference, reference.rows.filter(isMatch)])
    .filter(([, referenceRows]) => referenceRows.length);
  if (!metric) return sign > 0 ? groups : groups.reverse();
  const getSortKey = (row) => (metric in row.values ? sign * row.values[metric] : Number.MAX_VALUE);
  for (const [, referenceRows] of groups) referenceRows.sort((a, b) => getSortKey(a) - getSortKey(b));
  return groups.sort(([, a], [, b]) => getSortKey(a[0]) - getSortKey(b[0]));
}

export const getPageCount = (groups) => Math.max(1, Math.ceil(groups.length / PAGE_SIZE));
export const getPageNumber = (groups) => Math.max(1, Math.min(getPageCount(groups), parseInt(getState("page"), 10) || 1));
