// The files that differ from the template's or a snapshot's. A comparison starts a VM, so it waits for a click.

/** @import { Diff } from '../../../wire.js' */
/** @import { Visit } from '../../lib/router.js' */
/** @import { Tone } from '../../ui/parts.js' */
import { call, route } from '../../lib/api.js'
import { h, update } from '../../lib/dom.js'
import { bytes, count, message, number } from '../../lib/format.js'
import { address, varied } from '../../lib/router.js'
import { placeholder } from '../../ui/live.js'
import { code, empty, muted, status } from '../../ui/parts.js'
import { table } from '../../ui/table.js'

const maxRows = 2000

/** @type {Record<Diff['changes'][0]['change'], [Tone, string]>} */
const kinds = { added: ['good', 'Added'], changed: ['warn', 'Changed'], deleted: ['bad', 'Deleted'] }

/**
 * @param {Visit} visit
 * @param {string} id
 */
export function changesTab(visit, id) {
  const snapshot = h('input', { value: visit.query.snapshot, placeholder: 'Its template', spellcheck: 'false' })
  const path = h('input', { value: visit.query.path, placeholder: '/', spellcheck: 'false' })
  const button = h('button', { class: 'primary' }, 'Compare')
  const result = h('div', { class: 'card' }, empty('See which files have changed', 'A comparison takes some seconds, and leaves the sandbox as it is.'))

  /** @param {Event} event */
  async function onsubmit(event) {
    event.preventDefault()
    const body = { snapshot: snapshot.value.trim(), path: path.value }
    history.replaceState(null, '', varied(visit, body))
    button.disabled = true
    update(result, placeholder())
    try {
      update(result, drawDiff(id, /** @type {Diff} */ (await call('POST', route(['sandboxes', id, 'diff']), { body, signal: visit.signal }))))
    } catch (error) {
      update(result, h('div', { role: 'alert' }, empty('The comparison failed', message(error))))
    }
    button.disabled = false
  }

  return [
    h('form', { class: 'toolbar', onsubmit }, h('label', { class: 'row muted' }, 'Snapshot', snapshot), h('label', { class: 'row muted' }, 'Below', path), button),
    result,
  ]
}

/**
 * @param {string} id
 * @param {Diff} diff
 */
function drawDiff(id, { changes, truncated }) {
  if (changes.length === 0) return empty('No file differs', '')
  const cut = changes.length > maxRows ? `. The first ${number(maxRows)} are shown; name a directory, or use warren diff` : ''
  return [
    table(changes.slice(0, maxRows), ({ path }) => path, [
      ['Change', ({ change }) => status(...kinds[change])],
      ['Path', ({ path, change }) => (change === 'deleted' ? code(path) : h('a', { href: address(['sandboxes', id, 'files'], { path }) }, code(path))), 'wide'],
      ['Size', ({ type, size }) => muted(type === 'file' ? bytes(size ?? 0) : type), 'number'],
    ]),
    h('footer', { class: 'pager muted' }, (truncated ? 'More than ' : '') + count(changes.length, 'change') + cut),
  ]
}
