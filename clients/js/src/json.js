const MAX_DEPTH = 200;

/**
 * Serialize an event that may hold any value that a tool accepts or returns.
 * @param {unknown} event
 * @param {number} [maxStringLength] A longer string keeps its head and its tail, where receipts are.
 */
export function serializeEvent(event, maxStringLength = Number.POSITIVE_INFINITY) {
  /** @type {Set<object>} */
  const ancestors = new Set();

  /** @type {(value: unknown) => unknown} */
  const normalize = (value) => {
    if (typeof value === "bigint") return String(value);
    if (typeof value === "function") return undefined;
    if (typeof value === "string" && value.length > maxStringLength) {
      return `${value.slice(0, maxStringLength / 2)}\n${value.slice(-maxStringLength / 2)}`;
    }
    if (typeof value !== "object" || value === null) return value;
    if (ancestors.has(value) || ancestors.size > MAX_DEPTH) return "[circular]";
    ancestors.add(value);
    try {
      const plain = toPlainValue(value);
      if (typeof plain !== "object" || plain === null) return normalize(plain);
      if (Array.isArray(plain)) return plain.map(normalize);
      const members = Object.create(null);
      for (const [key, member] of Object.entries(plain)) if (member !== undefined) members[key] = normalize(member);
      return members;
    } catch {
      return "[unreadable]"; // A getter or toJSON threw.
    } finally {
      ancestors.delete(value);
    }
  };
  return JSON.stringify(normalize(event));
}

/** @param {object} value */
function toPlainValue(value) {
  if (value.constructor === Object || Array.isArray(value)) return value;
  if (ArrayBuffer.isView(value)) return Buffer.from(value.buffer, value.byteOffset, value.byteLength).toString("hex");
  if (value instanceof Response) return { status: value.status, url: value.url, headers: value.headers };
  if (value instanceof Request) return { method: value.method, url: value.url, headers: value.headers };
  if (value instanceof Map || value instanceof Headers || value instanceof URLSearchParams) {
    return Object.fromEntries(value);
  }
  if (value instanceof Set) return [...value];
  if (value instanceof Error) return String(value);
  return "toJSON" in value && typeof value.toJSON === "function" ? value.toJSON() : value;
}
