// Images and maps, each with its caption.
import { data, decodeBase64, getImageUrl } from "./data.js";
import { createElement, createText } from "./dom.js";

const colormaps = { change: decodeBase64(data.colormaps.change), attribution: decodeBase64(data.colormaps.attribution) };

export const createTile = (content, caption) => createElement("figure", {}, content, createText("figcaption", caption));
export const createImage = (index, alt, size) => createElement("img", { src: getImageUrl(index), alt, ...size });

// Colors are on a square-root scale, as in grid.png.
function drawMap(canvas, values, width, kind) {
  const pixels = new ImageData(width, values.length / width);
  values.forEach((value, index) => {
    const normalized = Math.sign(value) * Math.sqrt(Math.abs(value) / data.limits[kind]);
    const offset = 4 * Math.max(0, Math.min(255, Math.floor(128 * (normalized + 1))));
    pixels.data.set(colormaps[kind].subarray(offset, offset + 4), 4 * index);
  });
  Object.assign(canvas, { width, height: pixels.height });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
}

async function readPixels(index) {
  const image = createImage(index, "");
  await image.decode();
  const canvas = createElement("canvas", { width: image.naturalWidth, height: image.naturalHeight });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.drawImage(image, 0, 0);
  return context.getImageData(0, 0, canvas.width, canvas.height).data;
}

// Return the root mean square of the change over channels, with the sign of its sum.
function computeSignedChange([before, after]) {
  return Float32Array.from({ length: before.length / 4 }, (_, index) => {
    const [r, g, b] = [0, 1, 2].map((channel) => after[4 * index + channel] - before[4 * index + channel]);
    return ((r + g + b < 0 ? -1 : 1) * Math.hypot(r, g, b)) / 255 / Math.sqrt(3);
  });
}

function createMapTile(kind, caption, values, size) {
  const canvas = createElement("canvas", { className: kind, role: "img", ariaLabel: caption, ...size });
  Promise.resolve(values).then((resolved) => drawMap(canvas, resolved, size.width, kind));
  return createTile(canvas, caption);
}

// Return the tiles beside a counterfactual: its change and, if present, its attribution map, donor, mask and parts.
export function createMapTiles(row) {
  const { size, image } = row.reference;
  const change = Promise.all([image, row.image].map(readPixels)).then(computeSignedChange);
  const tiles = [createMapTile("change", `change\nL2 = ${row.values.l2.toFixed(2)}`, change, size)];
  if (row.attribution) {
    const values = new Float32Array(decodeBase64(row.attribution).buffer);
    tiles.push(createMapTile("attribution", `attribution\nsum = ${values.reduce((a, b) => a + b).toFixed(1)}`, values, size));
  }
  if ("donor" in row) tiles.push(createTile(createImage(row.donor, "Donor", size), "donor\nfrom a training image"));
  if ("mask" in row) tiles.push(createTile(createImage(row.mask, "Mask", size), "mask\nwhite may change"));
  if ("parts" in row) tiles.push(createTile(createImage(row.parts, "Parts", size), "parts\nsolid were replaced"));
  return tiles;
}

export const formatRowTitle = (row) => `${row.valid ? "" : "✗ "}${row.title}${row.sample ? `, sample ${row.sample}` : ""}`;
export const createWarnings = (row) => [
  ...(row.valid ? [] : [createText("p", row.reason, "reason")]),
  ...(row.other_labels ? [createText("p", `Other labels: ${row.other_labels}`)] : []),
  ...row.flags.map((flag) => createElement("span", { className: "flag", textContent: flag, title: data.glossary[flag] })),
];

export function createColorbar(kind) {
  const [limit, canvas] = [data.limits[kind], createElement("canvas")];
  const roots = Array.from({ length: 256 }, (_, index) => (index - 127.5) / 128);
  drawMap(canvas, roots.map((root) => root * Math.abs(root) * limit), 256, kind);
  const scale = createElement("span", { className: "scale" }, `−${limit.toPrecision(2)}`, canvas, `+${limit.toPrecision(2)}`);
  return createElement("p", { hidden: !limit }, createText("strong", kind), " ", scale, " ", data.glossary[kind]);
}
