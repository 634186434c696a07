/** @import { Page, UsageItem } from '../../wire.js' */
/** @import { Visit } from '../lib/router.js' */
import { get } from '../lib/api.js'
import { h } from '../lib/dom.js'
import { bytes, count, decimal } from '../lib/format.js'
import { isClusterAdmin, me } from '../lib/roles.js'
import { address, go, varied } from '../lib/router.js'
import { searchFor } from '../lib/search.js'
import { live } from '../ui/live.js'
import { choices, empty, figure, heading, meter, muted, notice } from '../ui/parts.js'
import { pager, table } from '../ui/table.js'

const pageSize = 100

/** @type {[string, (item: UsageItem) => number, (n: number) => string][]} */
const measures = [
  ['Sandbox-hours', (item) => item.sandbox_seconds / 3600, decimal],
  ['CPU seconds', (item) => item.cpu_seconds, decimal],
  ['Memory GiB-hours', (item) => item.memory_mb_seconds / 1024 / 3600, decimal],
  ['Stored now', (item) => item.stored_bytes, bytes],
]

/** @param {Visit} visit */
export function usagePage(visit) {
  const { signal, query } = visit
  const [by, key] = [query.by ?? 'template', query.key ?? 'job']
  const input = h('input', { value: key, required: true, 'aria-label': 'Metadata key', spellcheck: 'false', 'data-focus': 'key' })
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault()
    go(varied(visit, { key: input.value, page: undefined }))
  }
  /** @param {string} value */
  function label(value) {
    if (value === '') return muted(`Without ${by === 'metadata' ? key : by}`)
    const filter = by === 'metadata' ? { q: searchFor(key, value) } : { template: value }
    return by === 'team' ? value : h('a', { href: address(['sandboxes'], { ...filter, state: 'all', teams: isClusterAdmin() ? 'all' : undefined }) }, value)
  }
  const load = () => get(signal, ['usage'], { by: by === 'metadata' ? `metadata.${key}` : by, since: query.since })
  return [
    heading('Usage', {
      about: isClusterAdmin() ? 'All teams' : `Team ${me.team}`,
      actions: choices(visit, 'Period', 'since', [['1h', '1 hour'], ['24h', '24 hours'], ['7d', '7 days'], ['30d', '30 days']], { usual: '24h' }),
    }),
    h('div', { class: 'toolbar' },
      choices(visit, 'Group', 'by', [['template', 'By template'], ['metadata', 'By metadata'], ['team', 'By team']]),
      by === 'metadata' && h('form', { class: 'row', onsubmit }, input, h('button', {}, 'Apply'))),
    live(signal, 60_000, load, (/** @type {Page<UsageItem>} */ { items, missing }) => {
      /** @param {(item: UsageItem) => number} of */
      const sum = (of) => items.reduce((total, item) => total + of(item), 0)
      const [all, from] = [sum((item) => item.sandbox_seconds), Number(query.page) || 0]
      return [
        missing && notice('warn', h('strong', {}, 'These figures are incomplete. '), missing.join(' ')),
        h('div', { class: 'figures' }, measures.map(([name, of, format]) => figure(name, format(sum(of))))),
        h('div', { class: 'card' }, items.length === 0 ? empty('Nothing was used', 'No sandbox ran in this period.') : [
          table(items.slice(from, from + pageSize), (item) => item.key, [
            [by === 'metadata' ? key : by === 'team' ? 'Team' : 'Template', (item) => label(item.key), 'wide'],
            ['Share of the hours', (item) => meter(item.sandbox_seconds, all, `${Math.round((100 * item.sandbox_seconds) / (all || 1))}%`, false)],
            ...measures.map(([name, of, format]) => /** @type {import('../ui/table.js').Column<UsageItem>} */ ([name, (item) => format(of(item)), 'number'])),
          ]),
          pager(visit, count(items.length, 'group'), items.length > from + pageSize ? String(from + pageSize) : undefined),
        ]),
      ]
    }),
  ]
}
