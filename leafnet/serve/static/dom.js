// Building elements. A string among the children is always text, never HTML.

export const byId = id => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function badge(status) {
  return element("span", {className: `badge ${status.replaceAll(" ", "-")}`}, status);
}

export function counted(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

// Says something at the top of the page, with an Undo button if there is an `undo`. No text takes it away.
export function tell(text = "", undo = null) {
  byId("notice").hidden = !text;
  byId("notice").firstElementChild.textContent = text;
  Object.assign(byId("undo"), {hidden: !undo, onclick: () => (tell(), undo())});
}

const drawn = new Map();

// Whether what a part of the page shows has changed. Drawing it again needlessly would swallow a tap or some typing.
export function isNew(part, ...values) {
  const text = JSON.stringify(values);
  return drawn.get(part) !== text && Boolean(drawn.set(part, text));
}
