// JSON whose numbers keep their source text. Otherwise 2.0 would become an integer, and an int64
// would be rounded to a double.

class NumberLiteral {
  constructor(text) {
    this.text = text;
  }

  toString() {
    return this.text;
  }
}

// Parses `text`, with a NumberLiteral for each number.
export function parseJson(text) {
  return JSON.parse(text, (_, value, context) =>
    typeof value === "number" ? new NumberLiteral(context?.source ?? String(value)) : value,
  );
}

// Returns `value` as JSON on one line. `formatScalar` formats each key, string, boolean and null.
export function formatJson(value, formatScalar = JSON.stringify) {
  if (value instanceof NumberLiteral) return value.text;
  if (Array.isArray(value)) return `[${value.map((item) => formatJson(item, formatScalar)).join(", ")}]`;
  if (value === null || typeof value !== "object") return formatScalar(value);
  const members = Object.entries(value).map(([key, item]) => `${formatScalar(key)}: ${formatJson(item, formatScalar)}`);
  return `{${members.join(", ")}}`;
}

// Returns the nested arrays `value` with each integer literal written as a float.
export function convertToFloats(value) {
  if (Array.isArray(value)) return value.map(convertToFloats);
  return value instanceof NumberLiteral && /^-?\d+$/.test(value.text) ? new NumberLiteral(`${value}.0`) : value;
}
