// Builds and updates elements. A string only ever becomes a text node or an attribute's value, never markup.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | readonly (Leaf | readonly (Leaf | readonly Leaf[])[])[]} Content */
/** @typedef {(event: never) => unknown} Handler */
/** @typedef {Record<string, string | number | boolean | undefined | Handler>} Attributes */

/** @type {WeakMap<Element, Record<string, Handler>>} */
const handlers = new WeakMap()

/**
 * Makes an element. An attribute whose value is a function, such as onclick, is a handler.
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Attributes} attributes
 * @param {Content[]} content
 */
export function h(tag, attributes = {}, ...content) {
  const element = document.createElement(tag)
  fill(element, attributes, content)
  return element
}

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {Content[]} content
 */
export function svg(tag, attributes = {}, ...content) {
  const element = document.createElementNS('http://www.w3.org/2000/svg', tag)
  fill(element, attributes, content)
  return element
}

/**
 * @param {HTMLElement | SVGElement} element
 * @param {Attributes} attributes
 * @param {Content[]} content
 */
function fill(element, attributes, content) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === 'function') handlers.set(element, { ...handlers.get(element), [name]: value })
    else if (value !== false && value !== undefined) setAttribute(element, name, value === true ? '' : String(value))
  }
  Object.assign(element, handlers.get(element))
  for (const node of nodesOf(content)) element.append(node)
}

/**
 * @param {HTMLElement | SVGElement} element
 * @param {string} name
 * @param {string} value
 */
function setAttribute(element, name, value) {
  // The page's security policy forbids the attribute, and allows the property.
  if (name === 'style') element.style.cssText = value
  else element.setAttribute(name, value)
}

/** @param {Content[]} content */
function nodesOf(content) {
  return content
    .flat(3)
    .filter((leaf) => leaf !== false && leaf !== null && leaf !== undefined && leaf !== '')
    .map((leaf) => (leaf instanceof Node ? leaf : new Text(String(leaf))))
}

/** @param {Node} node */
const identity = (node) => node.nodeName + ' ' + (node instanceof Element ? (node.getAttribute('data-key') ?? '') : '')

/**
 * Gives an element new content. It keeps the nodes that it can, so that a refresh disturbs neither the focus nor
 * a selection. Items of a list need a data-key. The new elements may be copied and dropped, so nothing may hold on to them.
 * @param {Element} parent
 * @param {Content[]} content
 */
export function update(parent, ...content) {
  const spare = Map.groupBy(Array.from(parent.childNodes), identity)
  const wanted = nodesOf(content).map((node) => {
    const kept = spare.get(identity(node))?.shift()
    if (kept) makeLike(kept, node)
    return kept ?? node
  })
  arrange(parent, wanted)
}

/**
 * Makes these the children of an element, and moves none that is in its place.
 * @param {Element} parent
 * @param {Node[]} children
 */
export function arrange(parent, children) {
  const staying = new Set(children)
  for (const node of Array.from(parent.childNodes)) if (!staying.has(node)) node.remove()
  let next = parent.firstChild
  for (const node of children) {
    if (node === next) next = next.nextSibling
    else parent.insertBefore(node, next)
  }
}

/**
 * @param {Node} kept
 * @param {Node} model
 */
function makeLike(kept, model) {
  if (!(kept instanceof HTMLElement || kept instanceof SVGElement) || !(model instanceof Element)) {
    if (kept.nodeValue !== model.nodeValue) kept.nodeValue = model.nodeValue
    return
  }
  for (const name of kept.getAttributeNames()) if (!model.hasAttribute(name)) kept.removeAttribute(name)
  for (const { name, value } of model.attributes) if (kept.getAttribute(name) !== value) setAttribute(kept, name, value)
  for (const name of Object.keys(handlers.get(kept) ?? {})) Object.assign(kept, { [name]: null })
  handlers.set(kept, handlers.get(model) ?? {})
  Object.assign(kept, handlers.get(kept))
  update(kept, Array.from(model.childNodes))
}
