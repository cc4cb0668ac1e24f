// Elements, and numbers as text. Names only ever become text nodes.

function element(tag, className = "", ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function button(label, onclick) {
  return Object.assign(element("button", "", ...[label].flat()), { type: "button", onclick });
}

function swatch(colour) {
  const made = element("i", "swatch");
  made.style.background = colour;
  return made;
}

const whole = (value) => value.toLocaleString("en");
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const span = (from, to, text) => (text(from) === text(to) ? text(from) : `${text(from)} to ${text(to)}`);

// Seven digits are all that a float32 holds, so only a whole number gets them all.
function number(value, digits = Number.isInteger(value) ? 7 : 6) {
  const size = Math.abs(value),
    rounded = Number(value.toPrecision(digits));
  return size && (size >= 1e7 || size < 1e-4) ? rounded.toExponential() : String(rounded);
}

function duration(seconds) {
  if (seconds < 120) return `${Number(seconds.toFixed(3))} s`;
  const rounded = Math.round(seconds),
    pad = (part) => String(part).padStart(2, "0");
  return `${Math.floor(rounded / 3600)}:${pad(Math.floor(rounded / 60) % 60)}:${pad(rounded % 60)}`;
}

// Null where the member is absent. A rough value gets enough digits that printing adds nothing to its error.
function cellText(grid, column, member) {
  const parts = [finiteText(grid, column, member), grid.broken(column * grid.height + member) && "not finite"];
  return parts.filter(Boolean).join(", and ") || null;
}

function finiteText(grid, column, member) {
  const [low, high] = grid.range(column, member);
  if (Number.isNaN(low)) return null;
  if (!grid.rough) return span(low, high, (value) => number(value));
  const digits = (value) => Math.ceil(Math.log10(Math.abs(value / (value - grid.base[column]))) || 0) + 5;
  return `≈ ${span(low, high, (value) => number(value, Math.min(Math.max(digits(value), 3), 6)))}`;
}

// "3, 17", "776-783", "r3 r5" or "2 to 4", as pairs of a first and a last rank.
function rankRanges(text) {
  const found = text.matchAll(/(\d+)(?:\s*(?:[-–—:]|\.\.+|to)\s*[a-z]*\s*(\d+))?/gi);
  return [...found].map(([, first, last = first]) => [Number(first), Number(last)].sort((a, b) => a - b));
}
