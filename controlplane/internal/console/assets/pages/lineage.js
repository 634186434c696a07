// The tree of forks and snapshots around one sandbox or snapshot. Branches load as they are opened.

/** @import { LineageNode, Page } from '../../wire.js' */
import { get, list } from '../lib/api.js'
import { h } from '../lib/dom.js'
import { address, go } from '../lib/router.js'
import { icon } from '../ui/icons.js'
import { live, refresh } from '../ui/live.js'
import { card, chips, code, muted, notice, time } from '../ui/parts.js'
import { sandboxStatus } from '../ui/states.js'

const maxAncestors = 8
const childrenPerPage = 25
/** So many branches below the node are opened without being asked. */
const maxOpenedAtFirst = 12

/** @param {LineageNode} node */
const pageOf = (node) => address(node.kind === 'sandbox' ? ['sandboxes', node.id, 'lineage'] : ['snapshots', node.id])

class Tree {
  /** @type {Map<string, number>} The branches that are open, and how many pages each shows. */
  #open = new Map()
  /** @type {Map<string, Page<LineageNode>>} */
  #children = new Map()
  /** @type {LineageNode[]} The node that the page is about, and then its ancestors. */
  #line = []
  /** @type {string[]} */
  #missing = []
  /** The item that Tab reaches. */
  #focused = ''
  #signal

  /** @param {AbortSignal} signal */
  constructor(signal) {
    this.#signal = signal
  }

  /** @param {string} id */
  async load(id) {
    const first = this.#line.length === 0
    /** @type {Page<LineageNode>} */
    const line = await get(this.#signal, ['lineage', id], { limit: maxAncestors + 1 })
    ;[this.#line, this.#missing] = [line.items, line.missing ?? []]
    if (first) for (const node of line.items) this.#open.set(node.id, 1)
    await Promise.all(Array.from(this.#open.keys(), (open) => this.#loadChildren(open)))
    if (first) await this.#openBelow(id)
  }

  /** Opens the nearest branches first. @param {string} id */
  async #openBelow(id) {
    for (let level = [id], room = maxOpenedAtFirst; level.length > 0; room -= level.length) {
      level = level.flatMap((parent) => this.#childrenOf(parent)).filter((node) => node.has_children).slice(0, room).map((node) => node.id)
      for (const next of level) this.#open.set(next, 1)
      await Promise.all(level.map((next) => this.#loadChildren(next)))
    }
  }

  /** @param {string} id */
  async #loadChildren(id) {
    /** @type {Page<LineageNode>} */
    const all = { items: [] }
    for (let pages = this.#open.get(id) ?? 0; pages > 0; pages--) {
      /** @type {Page<LineageNode>} */
      const page = await list(this.#signal, ['lineage', id, 'children'], { limit: childrenPerPage, next_token: all.next_token })
      all.items.push(...page.items)
      this.#missing.push(...(page.missing ?? []))
      if (!(all.next_token = page.next_token)) break
    }
    this.#children.set(id, all)
  }

  /** Returns them oldest first, with the one that leads to the page's node even if it is on a later page. @param {string} id */
  #childrenOf(id) {
    const loaded = this.#children.get(id)?.items ?? []
    const onLine = this.#line.filter((node) => node.parent_id === id && !loaded.some((child) => child.id === node.id))
    return [...onLine, ...loaded.toReversed()]
  }

  /**
   * @param {string} id
   * @param {number} pages With 0 the branch closes.
   */
  #show(id, pages) {
    if (pages > 0) this.#open.set(id, pages)
    else this.#open.delete(id)
    this.#focused = id
    refresh()
  }

  draw() {
    const root = this.#line[this.#line.length - 1]
    return [
      Array.from(new Set(this.#missing), (text) => notice('warn', text)),
      h('div', { class: 'tree' },
        root.parent_id && h('a', { class: 'earlier', href: pageOf(root) }, 'Show earlier ancestors'),
        h('ul', { role: 'tree', 'aria-label': 'Lineage' }, this.#drawNode(root)),
        !root.has_children && h('p', { class: 'muted' }, 'It has no forks and no snapshots.')),
    ]
  }

  /**
   * @param {LineageNode} node
   * @param {LineageNode} [parent]
   * @returns {HTMLElement}
   */
  #drawNode(node, parent) {
    const { id } = node
    const pages = node.has_children ? (this.#open.get(id) ?? 0) : 0
    const current = id === this.#line[0].id
    const name = node.kind === 'snapshot' && node.name ? node.name : code(id)
    // Forks and snapshots copy their metadata, so only what is new is shown.
    const metadata = Object.fromEntries(Object.entries(node.metadata ?? {}).filter(([key, value]) => parent?.metadata?.[key] !== value))
    const toggle = node.has_children
      ? h('button', { class: 'toggle', tabindex: -1, 'aria-label': pages ? 'Close' : 'Open', onclick: () => this.#show(id, pages ? 0 : 1) }, icon('chevron'))
      : h('span', { class: 'toggle' })
    const row = h('div', {
      role: 'treeitem', class: `node ${node.kind}`, 'aria-selected': String(current), 'aria-expanded': node.has_children && String(pages > 0),
      tabindex: (this.#focused ? id === this.#focused : current) ? 0 : -1, onkeydown: (/** @type {KeyboardEvent} */ event) => this.#onKey(event, node),
    },
    toggle, icon(node.kind === 'sandbox' ? 'sandboxes' : 'snapshots'),
    node.state === 'forgotten' ? name : h('a', { href: pageOf(node), tabindex: -1 }, name),
    chips(metadata, (q) => address(['sandboxes'], { q, state: 'all' }), 3), sandboxStatus(node), muted(time(node.created_at)))
    return h('li', { role: 'none', 'data-key': id }, row, pages > 0 && h('ul', { role: 'group' },
      this.#children.get(id)?.next_token && h('li', { role: 'none' }, h('button', { class: 'quiet', onclick: () => this.#show(id, pages + 1) }, 'Show older ones')),
      this.#childrenOf(id).map((child) => this.#drawNode(child, node))))
  }

  /**
   * @param {KeyboardEvent} event
   * @param {LineageNode} node
   */
  #onKey(event, node) {
    if (!(event.target instanceof HTMLElement) || event.target.role !== 'treeitem' || event.altKey || event.ctrlKey || event.metaKey) return
    const items = Array.from(document.querySelectorAll('[role=treeitem]'))
    const [at, open] = [items.indexOf(event.target), node.has_children && this.#open.has(node.id)]
    /** @param {Element | null | undefined} item */
    const focus = (item) => item instanceof HTMLElement && item.focus()
    if (event.key === 'ArrowDown' || event.key === 'j' || (event.key === 'ArrowRight' && open)) focus(items[at + 1])
    else if (event.key === 'ArrowUp' || event.key === 'k') focus(items[at - 1])
    else if (event.key === 'ArrowRight' && node.has_children) this.#show(node.id, 1)
    else if (event.key === 'ArrowLeft' && open) this.#show(node.id, 0)
    else if (event.key === 'ArrowLeft') focus(event.target.closest('[role=group]')?.previousElementSibling)
    else if (event.key === 'Enter' && node.state !== 'forgotten') go(pageOf(node))
    else return
    event.preventDefault()
  }
}

/**
 * @param {AbortSignal} signal
 * @param {() => string | Promise<string>} findID
 */
export function lineageCard(signal, findID) {
  const tree = new Tree(signal)
  const legend = [h('span', { class: 'legend' }, icon('sandboxes'), 'Sandbox'), h('span', { class: 'legend snapshot' }, icon('snapshots'), 'Snapshot')]
  return card('Lineage', legend, live(signal, 20_000, async () => tree.load(await findID()), () => tree.draw()))
}
