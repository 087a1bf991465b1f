// Renders tables and heat maps. Data from the service is inserted as text, never as HTML.

const MAX_ROWS = 50;
const MAX_COLUMNS = 24;
const MAX_PIXELS = 512;
const [MIN_COLOR, MAX_COLOR, NON_FINITE_COLOR] = [[240, 245, 252], [20, 70, 160], [230, 120, 40]];

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Replaces the content of `table` with a row of `headers` and `rows` of cells, and returns it.
export function fillTable(table, headers, rows) {
  const createRow = (tag, cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
  table.replaceChildren(createRow("th", headers), ...rows.map((cells) => createRow("td", cells)));
  return table;
}

// Renders a tensor as a matrix: its last axis as columns, and all other axes as rows.
export function renderTensor(title, { dtype, shape, data }) {
  const sizes = shape.map(Number);
  const columnCount = sizes.at(-1) ?? 1;
  const rowCount = data.length && data.length / columnCount;
  const heading = createElement("h3", {}, `${title}: ${dtype} (${sizes.join(", ")})`);
  if (!rowCount) return createElement("div", {}, heading, "No elements.");
  const table = renderValues(data, sizes, rowCount, columnCount);
  return createElement("div", {}, heading, table, renderHeatMap(data, rowCount, columnCount));
}

// Renders the first MAX_ROWS x MAX_COLUMNS elements of the row-major `data` as a table.
function renderValues(data, sizes, rowCount, columnCount) {
  const columns = range(Math.min(columnCount, MAX_COLUMNS));
  const rows = range(Math.min(rowCount, MAX_ROWS)).map((row) => [
    formatCoordinates(row, sizes.slice(0, -1)),
    ...columns.map((column) => renderCell(data[row * columnCount + column])),
  ]);
  const table = fillTable(createElement("table", {}), ["", ...columns], rows);
  const isTruncated = rowCount > MAX_ROWS || columnCount > MAX_COLUMNS;
  const note = isTruncated ? `The first ${rows.length} × ${columns.length} of ${rowCount} × ${columnCount}.` : "";
  return createElement("div", { className: "values" }, table, note);
}

// Renders `value`. A long float is rounded, and its tooltip has all digits.
function renderCell(value) {
  const text = String(value);
  const isLongFloat = text.length > 8 && /^-?\d+[.e]/.test(text);
  return createElement("span", { title: text }, isLongFloat ? formatRounded(Number(text)) : text);
}

// Renders the row-major `data` as an image, subsampled to at most MAX_PIXELS along each side.
function renderHeatMap(data, rowCount, columnCount) {
  const numbers = data.map(Number);
  const finite = numbers.filter(Number.isFinite);
  const [min, max] = [Math.min, Math.max].map((select) => finite.reduce((a, b) => select(a, b), finite[0]));
  const [width, height] = [columnCount, rowCount].map((count) => Math.min(count, MAX_PIXELS));
  const image = new ImageData(width, height);
  for (const y of range(height)) {
    for (const x of range(width)) {
      const value = numbers[Math.floor((y * rowCount) / height) * columnCount + Math.floor((x * columnCount) / width)];
      // Halved, so that the differences cannot overflow.
      const fraction = max > min ? (value / 2 - min / 2) / (max / 2 - min / 2) : 0.5;
      const color = Number.isFinite(value)
        ? MIN_COLOR.map((channel, i) => channel + fraction * (MAX_COLOR[i] - channel))
        : NON_FINITE_COLOR;
      image.data.set([...color, 255], 4 * (y * width + x));
    }
  }
  const canvas = createElement("canvas", { width, height, role: "img", ariaLabel: "Heat map" });
  canvas.getContext("2d").putImageData(image, 0, 0);
  canvas.style.width = `${Math.min(36 * width, MAX_PIXELS)}px`;
  canvas.style.height = `${Math.min(36 * height, MAX_PIXELS / 2)}px`;
  const legend = [
    finite.length ? `From ${formatRounded(min)} (light) to ${formatRounded(max)} (dark).` : "",
    finite.length < numbers.length ? "Orange is not finite." : "",
  ];
  return createElement("figure", {}, canvas, createElement("figcaption", {}, legend.join(" ")));
}

// Returns the coordinates of the row-major `flatIndex` in axes of `sizes`.
function formatCoordinates(flatIndex, sizes) {
  const strides = sizes.map((_, axis) => sizes.slice(axis + 1).reduce((a, b) => a * b, 1));
  return sizes.map((size, axis) => Math.floor(flatIndex / strides[axis]) % size).join(", ");
}

const range = (count) => [...Array(count).keys()];
const formatRounded = (number) => String(Number(number.toPrecision(6)));
