/** @import { Page, Template } from '../../wire.js' */
/** @import { Visit } from '../lib/router.js' */
import { get } from '../lib/api.js'
import { h } from '../lib/dom.js'
import { count, size } from '../lib/format.js'
import { live } from '../ui/live.js'
import { code, empty, heading, link, muted, time } from '../ui/parts.js'
import { searchBox } from '../ui/search.js'
import { buildStatus } from '../ui/states.js'
import { pager, table } from '../ui/table.js'

const pageSize = 100

/** @param {Template} template */
export function sourceOf({ spec }) {
  if (spec.dockerfile) return 'A Dockerfile'
  return spec.image || spec.from_template || (spec.name === 'base' ? 'Built in' : 'base')
}

/** @param {Visit} visit */
export function templatesPage(visit) {
  const { signal, query } = visit
  return [
    heading('Templates', { about: ['Read-only here. Declare them with Terraform, or build one with ', code('warren build'), '.'] }),
    h('div', { class: 'toolbar' }, searchBox(visit, 'Search by name')),
    h('div', { class: 'card' }, live(signal, 5000, () => get(signal, ['templates']), (/** @type {Page<Template>} */ { items }) => {
      const found = items.filter(({ spec }) => spec.name.includes(query.q ?? ''))
      const from = Number(query.page) || 0
      return found.length === 0 ? empty('No template matches', 'A search finds a part of a name.') : [
        table(found.slice(from, from + pageSize), (t) => t.id, [
          ['Template', (t) => link(['templates', t.spec.name], t.spec.name)],
          ['Latest build', (t) => buildStatus(t.build)],
          ['From', (t) => h('span', { class: 'clip', title: sourceOf(t) }, sourceOf(t))],
          ['Size', (t) => t.effective.cpu_count > 0 && muted(size(t.effective))],
          ['Updated', (t) => muted(time(t.updated_at)), 'number'],
        ]),
        pager(visit, count(found.length, 'template'), found.length > from + pageSize ? String(from + pageSize) : undefined),
      ]
    })),
  ]
}
