// Names come from users' files, so text is inserted only as text nodes, never as HTML.
export const byId = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const createText = (tag, textContent, className = "") => createElement(tag, { textContent, className });
