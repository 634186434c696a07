/** @import { Activity, ActivityStep, Host, Page, Pool } from '../../wire.js' */
/** @import { Visit } from '../lib/router.js' */
import { get } from '../lib/api.js'
import { h } from '../lib/dom.js'
import { MiB, bytes, clock, count, duration, number } from '../lib/format.js'
import { isClusterOperator, me } from '../lib/roles.js'
import { address } from '../lib/router.js'
import { chart } from '../ui/chart.js'
import { live } from '../ui/live.js'
import { card, choices, empty, figure, heading, link, meter, muted } from '../ui/parts.js'
import { hostStatus } from '../ui/states.js'
import { table } from '../ui/table.js'
import { memoryMeter } from './hosts.js'
import { noPools, warmMeter } from './pools.js'

const stepsInWindow = 60
const maxRows = 5

/** The causes that a record can have lead to a search for it. */
const causes = [
  { cause: 'oom', label: 'Out of memory', color: 'pink', recorded: true },
  { cause: 'workload', label: 'Workload fault', color: 'amber', recorded: true },
  { cause: 'platform', label: 'Platform fault', color: 'red', recorded: true },
  { cause: 'start_failed', label: 'Start failed', color: 'violet' },
  { cause: 'no_room', label: 'No room', color: 'blue' },
  { cause: 'quota', label: 'Over quota', color: 'grey' },
]

/** @param {Visit} visit */
export function overviewPage(visit) {
  const { signal, query } = visit
  const wholeCluster = isClusterOperator() && query.scope !== 'team'
  const actions = [
    isClusterOperator() && choices(visit, 'Scope', 'scope', [['cluster', 'Cluster'], ['team', 'My team']]),
    choices(visit, 'Window', 'window', [['5m', '5 min'], ['15m', '15 min'], ['1h', '1 hour']], { usual: '15m' }),
  ]
  return [
    heading('Overview', { about: wholeCluster ? 'All teams' : `Team ${me.team}`, actions }),
    live(signal, 3000, () => get(signal, wholeCluster ? ['cluster', 'activity'] : ['activity'], { window: query.window }),
      (/** @type {Activity} */ activity) => drawActivity(visit, activity, wholeCluster)),
    h('div', { class: 'grid' },
      isClusterOperator() && card('Hosts', link(['hosts'], 'All hosts'), live(signal, 5000, () => get(signal, ['hosts']), drawHosts)),
      card('Pools', link(['pools'], 'All pools'), live(signal, 5000, () => get(signal, ['pools']), drawPools))),
  ]
}

/**
 * @param {Visit} visit
 * @param {Activity} activity
 * @param {boolean} wholeCluster
 */
function drawActivity(visit, { steps, step_seconds: stepSeconds, total, usage, counted_since: countedSince }, wholeCluster) {
  const absent = stepsInWindow - steps.length
  const times = Array.from({ length: stepsInWindow }, (_, i) => Date.parse(steps[0].at) + (i - absent) * stepSeconds * 1000)
  /** @param {(step: ActivityStep) => number | undefined} of */
  const values = (of) => times.map((_, i) => (i < absent ? undefined : of(steps[i - absent])))
  const operation = visit.query.operation ?? 'create'
  const [creates, failures] = [total.latencies?.create, total.failures ?? {}]
  const since = `since ${clock(Math.max(Date.parse(countedSince), Date.parse(total.at)))}`
  const failed = Object.values(failures).reduce((sum, n) => sum + n, 0)

  const operations = choices(visit, 'Operation', 'operation',
    [['create', 'Create'], ['resume', 'Resume'], ['fork', 'Fork'], ['pause', 'Pause'], ['snapshot', 'Snapshot']])
  const failureCounts = causes.map(({ cause, label, color, recorded }) =>
    h('li', {}, h('i', { class: 'swatch', style: `background: var(--${color})` }),
      recorded && failures[cause] ? h('a', { href: address(['sandboxes'], { state: 'all', cause, teams: wholeCluster && me.role === 'admin' ? 'all' : undefined }) }, label) : label,
      h('b', {}, number(failures[cause] ?? 0))))

  return [
    h('div', { class: 'figures' },
      figure('Running', number(usage.sandboxes), `${number(usage.cpu_count)} vCPU · ${bytes(usage.memory_mb * MiB)}`),
      figure('Paused', number(usage.paused_sandboxes)),
      figure('Starts', number(total.starts), since),
      figure('Median create', creates ? duration(creates.p50_ms) : '–', creates && `99% within ${duration(creates.p99_ms)}`),
      figure('Failures', number(failed), since)),
    h('div', { class: 'grid' },
      card('Starts a second', 'Creates, forks and resumes', chart({
        label: 'Starts a second', kind: 'bars', times, format: number, none: `No sandbox has started ${since}.`, least: 1 / stepSeconds,
        series: [{ label: 'Starts a second', color: 'green', values: values((step) => step.starts / stepSeconds) }],
      })),
      card('Latency', operations, chart({
        label: `Latency of ${operation}`, kind: 'lines', times, format: duration, none: `There has been no ${operation} ${since}.`,
        series: [
          { label: 'Median', color: 'green', values: values((step) => step.latencies?.[operation]?.p50_ms) },
          { label: '99th percentile', color: 'blue', values: values((step) => step.latencies?.[operation]?.p99_ms) },
        ],
      }))),
    card('Failures by cause', `In steps of ${stepSeconds} s`, h('div', { class: 'with-key' },
      chart({
        label: 'Failures by cause', kind: 'bars', times, format: number, least: 2, none: `Nothing has failed ${since}.`,
        series: causes.map(({ cause, label, color }) => ({ label, color, values: values((step) => step.failures?.[cause]) })),
      }),
      h('ul', { class: 'key' }, failureCounts))),
  ]
}

/** @param {Page<Host>} hosts */
function drawHosts({ items }) {
  if (items.length === 0) return empty('No hosts', 'No host has joined the cluster yet.')
  /** @param {Host} host */
  const trouble = (host) => (!host.ready ? 2 : host.cordoned || host.short_of ? 1 : 0)
  const worstFirst = items.toSorted((a, b) => trouble(b) - trouble(a) || b.sandboxes - a.sandboxes)
  return [
    table(worstFirst.slice(0, maxRows), (host) => host.id, [
      ['Host', (host) => host.hostname], ['State', hostStatus],
      ['Sandboxes', (host) => number(host.sandboxes), 'number'], ['Memory used', memoryMeter],
    ]),
    items.length > maxRows && h('footer', { class: 'pager' },
      muted(`${number(items.filter((host) => host.ready).length)} of ${count(items.length, 'host')} are ready`),
      meter(items.reduce((n, host) => n + host.sandboxes, 0), items.reduce((n, host) => n + host.max_sandboxes, 0), 'of all room for sandboxes')),
  ]
}

/** @param {Page<Pool>} pools */
function drawPools({ items }) {
  if (items.length === 0) return noPools()
  const emptiestFirst = items.toSorted((a, b) => b.spec.warm - b.status.ready - (a.spec.warm - a.status.ready))
  return [
    table(emptiestFirst.slice(0, maxRows), (pool) => pool.id, [
      ['Pool', (pool) => pool.spec.name, 'wide'], ['In use', (pool) => number(pool.status.in_use), 'number'], ['Warm', warmMeter],
    ]),
    items.length > maxRows && h('footer', { class: 'pager' }, muted(`${maxRows} of ${count(items.length, 'pool')}`)),
  ]
}
