// The events of a sandbox's life. The start and the end of a command make one entry.

/** @import { LogEntry } from '../../../wire.js' */
import { call } from '../../lib/api.js'
import { h } from '../../lib/dom.js'
import { clock, dateTime, duration, message } from '../../lib/format.js'
import { joinPath } from '../../lib/router.js'
import { live } from '../../ui/live.js'
import { empty } from '../../ui/parts.js'

const maxEntries = 1000
/** These say nothing that the rest of the page does not. */
const hiddenFields = ['logger', 'cause', 'cpuSeconds', 'peakMemoryMB', 'oomKills']

/** @typedef {{entry: LogEntry, end?: LogEntry}} Item */

/**
 * @param {AbortSignal} signal
 * @param {string} id
 */
export function timeline(signal, id) {
  const path = joinPath(['v2', 'sandboxes', id, 'logs'], { direction: 'backward', limit: maxEntries })
  return live(signal, 5000, () => /** @type {Promise<{logs: LogEntry[]}>} */ (call('GET', path, { signal })), ({ logs }) =>
    logs.length === 0 ? empty('No events', 'Nothing is recorded for this sandbox.') : [
      h('ol', { class: 'timeline' }, pairUp(logs.toReversed()).reverse().map(drawItem)),
      logs.length === maxEntries && h('footer', { class: 'pager muted' }, 'Earlier events are left out.'),
    ])
}

/** @param {LogEntry[]} entries Oldest first. */
function pairUp(entries) {
  /** @type {Item[]} */
  const items = []
  /** @type {Map<string | undefined, Item>} */
  const running = new Map()
  for (const entry of entries) {
    const started = entry.message === 'Process ended' && running.get(entry.fields.pid)
    if (started) {
      started.end = entry
      running.delete(entry.fields.pid)
    } else {
      items.push({ entry })
      if (entry.message === 'Process started') running.set(entry.fields.pid, items[items.length - 1])
    }
  }
  return items
}

/** @param {Item} item */
function drawItem({ entry, end }) {
  const { level } = end ?? entry
  const isCommand = entry.message === 'Process started'
  const details = Object.entries(entry.fields).filter(([name, value]) => !hiddenFields.includes(name) && value)
  const outcome = end && `${end.fields.error || `exit status ${end.fields.exitCode}`}, after ${duration(Date.parse(end.timestamp) - Date.parse(entry.timestamp))}`
  return h('li', { class: level === 'error' ? 'bad' : level === 'warn' ? 'warn' : isCommand ? 'plain' : 'info', 'data-key': entry.timestamp },
    h('time', { datetime: entry.timestamp, title: dateTime(entry.timestamp) }, clock(entry.timestamp)),
    isCommand
      ? h('div', {}, h('code', {}, entry.fields.command), h('small', {}, outcome ?? `started as process ${entry.fields.pid}`))
      : h('div', {}, entry.message, details.length > 0 && h('small', {}, details.map(([name, value], i) =>
        [i > 0 && ' · ', name === 'reason' ? message(value) : [`${name}: `, h('bdi', {}, value)]]))))
}
