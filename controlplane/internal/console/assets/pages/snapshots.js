/** @import { Page, Snapshot } from '../../wire.js' */
/** @import { Visit } from '../lib/router.js' */
import { get, list, optional } from '../lib/api.js'
import { h } from '../lib/dom.js'
import { count, dateTime } from '../lib/format.js'
import { address, varied } from '../lib/router.js'
import { metadataFilter } from '../lib/search.js'
import { live } from '../ui/live.js'
import { card, chips, code, empty, facts, heading, link, muted, time } from '../ui/parts.js'
import { metadataSearchBox } from '../ui/search.js'
import { pager, table } from '../ui/table.js'
import { lineageCard } from './lineage.js'

/** @param {Visit} visit */
export function snapshotsPage(visit) {
  const { signal, query } = visit
  const load = async () => list(signal, ['snapshots'], { metadata: metadataFilter(query.q ?? ''), sandbox_id: query.sandbox, limit: 50, next_token: query.page })
  return [
    heading('Snapshots', { about: query.sandbox && ['Of the sandbox ', link(['sandboxes', query.sandbox], code(query.sandbox))] }),
    h('div', { class: 'toolbar' }, metadataSearchBox(visit, 'Search by metadata, such as job=7, or give a name')),
    h('div', { class: 'card' }, live(signal, query.q || query.sandbox ? 60_000 : 10_000, load, (/** @type {Page<Snapshot>} */ { items, next_token: nextToken }) =>
      items.length === 0 ? empty(query.q ? 'No snapshot matches' : 'No snapshots', 'A snapshot keeps a sandbox’s memory and disk, and has its metadata.') : [
        table(items, (s) => s.id, [
          ['Snapshot', (s) => link(['snapshots', s.id], s.name || code(s.id))],
          ['Sandbox', (s) => link(['sandboxes', s.sandbox_id], code(s.sandbox_id))],
          ['Metadata', (s) => chips(s.metadata, (q) => varied(visit, { q, page: undefined }), 3), 'wide'],
          ['Holds', (s) => muted(holds(s))],
          ['Taken', (s) => muted(time(s.created_at)), 'number'],
        ]),
        pager(visit, `${count(items.length, 'snapshot')}${nextToken || query.page ? ' on this page' : ''}, newest first`, nextToken),
      ])),
  ]
}

/** @param {Snapshot} snapshot */
const holds = (snapshot) => (snapshot.disk_only ? 'Disk only' : 'Memory and disk')

/** @param {Visit} visit */
export function snapshotPage({ signal, path: [, ref] }) {
  const load = () => /** @type {Promise<Snapshot | undefined>} */ (optional(get(signal, ['snapshots', ref])))
  return [
    live(signal, 0, load, (s) => [
      heading(s?.name || ref, { parent: ['Snapshots', address(['snapshots'])], about: !s && 'There is no such snapshot now.' }),
      s && card('Details', '', facts([
        ['ID', code(s.id)], ['Sandbox', link(['sandboxes', s.sandbox_id], code(s.sandbox_id))], ['Holds', holds(s)],
        ['Taken', dateTime(s.created_at) + (s.policy_id ? ', by a policy' : '')], ['Expires', time(s.expires_at)],
        ['Metadata', chips(s.metadata, (q) => address(['snapshots'], { q }))], ['Start from it', code(`warren start ${s.id}`)],
      ])),
    ]),
    // A deleted snapshot still has its place in the tree.
    lineageCard(signal, async () => (await load())?.id ?? ref),
  ]
}
