/** @import { Content } from '../lib/dom.js' */
/** @import { Visit } from '../lib/router.js' */
import { h } from '../lib/dom.js'
import { varied } from '../lib/router.js'

/**
 * A title, what to show for a row, and the class of the cells: "number" aligns right, and "wide" takes the free room and wraps.
 * @template T
 * @typedef {[string, (row: T) => Content, ('number' | 'wide')?]} Column
 */

/**
 * @template T
 * @param {T[]} rows
 * @param {(row: T) => string} keyOf
 * @param {(Column<T> | false)[]} columns
 */
export function table(rows, keyOf, columns) {
  const shown = columns.filter((column) => column !== false)
  return h('div', { class: 'table', 'data-key': 'table' }, h('table', {},
    h('thead', {}, h('tr', {}, shown.map(([title, , kind]) => h('th', { class: kind, scope: 'col' }, title)))),
    h('tbody', {}, rows.map((row) => h('tr', { 'data-key': keyOf(row), 'data-row': true }, shown.map(([, cell, kind]) => h('td', { class: kind }, cell(row))))))))
}

/**
 * Links to the first and the next page of a listing.
 * @param {Visit} visit
 * @param {string} summary
 * @param {string | undefined} nextToken
 */
export const pager = (visit, summary, nextToken) =>
  h('footer', { class: 'pager' },
    h('span', { class: 'muted' }, summary),
    h('div', { class: 'row' },
      visit.query.page && h('a', { class: 'button', href: varied(visit, { page: undefined }) }, 'First page'),
      nextToken && h('a', { class: 'button', href: varied(visit, { page: nextToken }), 'data-key': 'next' }, 'Next page')))
