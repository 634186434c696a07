/** @import { Page, Sandbox, SandboxRecord } from '../../wire.js' */
/** @import { Visit } from '../lib/router.js' */
import { list } from '../lib/api.js'
import { h } from '../lib/dom.js'
import { count, duration, size } from '../lib/format.js'
import { isClusterAdmin, me } from '../lib/roles.js'
import { address, varied } from '../lib/router.js'
import { metadataFilter } from '../lib/search.js'
import { live } from '../ui/live.js'
import { chips, choices, code, empty, heading, link, muted, notice, status, time } from '../ui/parts.js'
import { filterMenu, metadataSearchBox } from '../ui/search.js'
import { sandboxStatus } from '../ui/states.js'
import { pager, table } from '../ui/table.js'

const pageSize = 50

/** @param {Visit} visit */
export function sandboxesPage(visit) {
  const { signal, query } = visit
  // Only records have the sandboxes that were deleted, and the causes.
  const fromRecords = query.state === 'ended' || query.state === 'all' || Boolean(query.cause)
  const load = async () => list(signal, [fromRecords ? 'records' : 'sandboxes'], {
    state: query.state === 'all' ? undefined : (query.state ?? 'running,paused'), cause: query.cause, template: query.template,
    metadata: metadataFilter(query.q ?? ''), all_teams: query.teams === 'all' ? 'true' : undefined, limit: pageSize, next_token: query.page,
  })
  return [
    heading('Sandboxes', { actions: isClusterAdmin() && choices(visit, 'Teams', 'teams', [['own', 'My team'], ['all', 'All teams']]) }),
    h('div', { class: 'toolbar' },
      metadataSearchBox(visit, 'Search by metadata, such as job=7, or give an ID'),
      query.template && h('a', { class: 'button', href: varied(visit, { template: undefined, page: undefined }), title: 'Remove this filter' }, `Template ${query.template} ✕`),
      fromRecords && filterMenu(visit, 'Cause', 'cause', [
        ['', 'Any cause'], ['oom', 'Out of memory'], ['workload', 'Workload fault'], ['platform', 'Platform fault'], ['timeout', 'Timed out'], ['deleted', 'Deleted'],
      ]),
      choices(visit, 'State', 'state', [['live', 'Live'], ['running', 'Running'], ['paused', 'Paused'], ['ended', 'Ended'], ['all', 'All']], { cleared: { cause: undefined } })),
    // A search can pass over many sandboxes, so it is repeated less often.
    live(signal, fromRecords || query.q || query.template || query.state ? 60_000 : 5000, load, (/** @type {Page<Sandbox & Partial<SandboxRecord>>} */ page) => [
      page.missing?.map((text) => notice('warn', text)),
      h('div', { class: 'card' }, page.items.length === 0 ? nothing(visit) : [
        drawTable(visit, page.items, fromRecords),
        pager(visit, `${count(page.items.length, 'sandbox', 'sandboxes')}${page.next_token || query.page ? ' on this page' : ''}, newest first`, page.next_token),
      ]),
    ]),
  ]
}

/**
 * @param {Visit} visit
 * @param {(Sandbox & Partial<SandboxRecord>)[]} sandboxes
 * @param {boolean} fromRecords
 */
const drawTable = (visit, sandboxes, fromRecords) =>
  table(sandboxes, (sb) => sb.id, [
    // A key opens only the sandboxes of its own team.
    ['Sandbox', (sb) => (sb.team === me.team ? link(['sandboxes', sb.id], code(sb.id)) : code(sb.id))],
    visit.query.teams === 'all' && ['Team', (sb) => sb.team],
    ['State', (sb) => h('span', { class: 'row' }, sandboxStatus(sb), Boolean(sb.oom_kills) && status('warn', 'Out of memory'))],
    ['Template', (sb) => h('span', { class: 'clip' }, sb.template_name || sb.template_id)],
    ['Metadata', (sb) => chips(sb.metadata, (q) => varied(visit, { q, page: undefined }), 3), 'wide'],
    fromRecords ? ['Ran for', (sb) => muted(duration(1000 * (sb.running_seconds ?? 0))), 'number'] : ['Size', (sb) => muted(size(sb))],
    ['Created', (sb) => muted(time(sb.created_at)), 'number'],
  ])

/** @param {Visit} visit */
function nothing(visit) {
  const { q, cause, template, state, page } = visit.query
  if (page) return empty('No more sandboxes', h('a', { href: varied(visit, { page: undefined }) }, 'Go to the first page'))
  if (!q && !cause && !template && !state) return empty('No sandbox is running or paused', ['Start one with ', code('warren start'), ' or with an E2B SDK.'])
  return empty('No sandbox matches', 'A search finds the sandboxes that have all its pairs, exactly.',
    state === 'all' ? h('a', { class: 'button', href: address(visit.path) }, 'Clear the search')
      : h('a', { class: 'button', href: varied(visit, { state: 'all' }) }, 'Search in every state'))
}
