// A sandbox's record: why it ended, what it used, and what happened in it.

/** @import { Metric, SandboxRecord } from '../../../wire.js' */
/** @import { Visit } from '../../lib/router.js' */
import { call, optional } from '../../lib/api.js'
import { h } from '../../lib/dom.js'
import { MiB, bytes, count, dateTime, duration, message, number } from '../../lib/format.js'
import { isClusterOperator } from '../../lib/roles.js'
import { address, joinPath } from '../../lib/router.js'
import { chart } from '../../ui/chart.js'
import { live } from '../../ui/live.js'
import { card, chips, code, facts, figure, link, notice } from '../../ui/parts.js'
import { readRecord } from './read.js'
import { timeline } from './timeline.js'

const maxPoints = 90

/**
 * @param {Visit} visit
 * @param {string} id
 */
export function summaryTab({ signal }, id) {
  const record = shared(() => readRecord(signal, id))
  const metrics = () => /** @type {Promise<Metric[] | undefined>} */ (optional(call('GET', joinPath(['sandboxes', id, 'metrics']), { signal })))
  return [
    live(signal, 5000, record, drawUse),
    live(signal, 5000, metrics, drawCharts),
    h('div', { class: 'grid lopsided' }, card('Timeline', 'Newest first', timeline(signal, id)), card('Details', '', live(signal, 5000, record, drawDetails))),
  ]
}

/**
 * Makes the calls that overlap share one result.
 * @template T
 * @param {() => Promise<T>} load
 */
function shared(load) {
  /** @type {Promise<T> | undefined} */
  let pending
  return () => (pending ??= load().finally(() => (pending = undefined)))
}

/** @param {SandboxRecord} record */
function drawUse(record) {
  const { end, oom_kills: kills, oom_command: killed } = record
  const faulty = end?.cause === 'workload' || end?.cause === 'platform'
  return [
    faulty && notice('bad', h('strong', {}, end.cause === 'workload' ? 'Its workload ended it. ' : 'Warren or its host failed it. '), h('samp', {}, message(end.reason ?? ''))),
    kills > 0 && notice('warn', h('strong', {}, 'It ran out of memory. '), `The guest killed ${count(kills, 'process', 'processes')}.`, killed && h('samp', {}, killed)),
    record.missing?.map((text) => notice('warn', message(text))),
    h('div', { class: 'figures' },
      figure('Ran for', duration(1000 * record.running_seconds)),
      figure('CPU time', duration(1000 * record.cpu_seconds)),
      figure('Peak memory', record.peak_memory_mb ? bytes(record.peak_memory_mb * MiB) : '–', `of ${bytes(record.memory_mb * MiB)}`),
      figure('Commands', number(record.commands))),
  ]
}

/** Only a running sandbox has samples. Each point shows the highest in its span. @param {Metric[] | undefined} samples */
function drawCharts(samples) {
  const last = samples?.at(-1)
  if (!samples || !last) return undefined
  const stepSeconds = 5 * Math.max(1, Math.ceil((last.timestampUnix - samples[0].timestampUnix) / 5 / maxPoints))
  const steps = Map.groupBy(samples, (sample) => Math.round((last.timestampUnix - sample.timestampUnix) / stepSeconds))
  const ago = Array.from({ length: Math.min(maxPoints, Math.max(12, ...steps.keys())) + 1 }, (_, i) => i).reverse()
  /**
   * @param {string} label
   * @param {string} color
   * @param {(sample: Metric) => number} of
   * @param {number} top
   * @param {(n: number) => string} format
   */
  const plot = (label, color, of, top, format) => card(label, format(of(last)), chart({
    label, kind: 'lines', top, format, times: ago.map((n) => 1000 * (last.timestampUnix - n * stepSeconds)),
    series: [{ label, color, values: ago.map((n) => steps.get(n)?.map(of).reduce((a, b) => Math.max(a, b))) }],
  }))
  return h('div', { class: 'grid thirds' },
    plot('CPU', 'green', (s) => s.cpuUsedPct, 100, (n) => `${Math.round(n)}%`),
    plot('Memory', 'blue', (s) => s.memUsed, last.memTotal, bytes),
    plot('Disk', 'violet', (s) => s.diskUsed, last.diskTotal, bytes))
}

/** @param {SandboxRecord} record */
const drawDetails = (record) => facts([
  ['Metadata', chips(record.metadata, (q) => address(['sandboxes'], { q, state: 'all' }))],
  record.parent_id === record.template_id
    ? ['Snapshot', link(['snapshots', record.template_id], record.template_name || code(record.template_id))]
    : ['Template', record.template_name || code(record.template_id)],
  ['Parent', record.parent_id && record.parent_id !== record.template_id && link(['sandboxes', record.id, 'lineage'], code(record.parent_id))],
  ['Host', record.host && (isClusterOperator() ? h('a', { href: address(['hosts'], { q: record.host }) }, code(record.host)) : code(record.host))],
  ['Disk', bytes(record.disk_mb * MiB)],
  ['Created', dateTime(record.created_at)],
  ['Ended', record.end && dateTime(record.end.at)],
  ['Snapshots', h('a', { href: address(['snapshots'], { sandbox: record.id }) }, 'List them')],
])
