/** @import { Host, Page } from '../../wire.js' */
/** @import { Visit } from '../lib/router.js' */
import { get, post } from '../lib/api.js'
import { h } from '../lib/dom.js'
import { MiB, bytes, count, message, number } from '../lib/format.js'
import { ask } from '../ui/dialog.js'
import { live } from '../ui/live.js'
import { empty, figure, heading, meter, muted } from '../ui/parts.js'
import { searchBox } from '../ui/search.js'
import { hostStatus } from '../ui/states.js'
import { table } from '../ui/table.js'

/**
 * @param {number} totalMB
 * @param {number} availableMB
 */
const useMeter = (totalMB, availableMB) =>
  totalMB === 0 ? muted('–') : meter(totalMB - availableMB, totalMB, `${Math.round(100 - (100 * availableMB) / totalMB)}% of ${bytes(totalMB * MiB)}`)

/** @param {Host} host */
export const memoryMeter = (host) => useMeter(host.memory_mb, host.memory_available_mb)

/** @param {Host} host */
const labelsOf = (host) => Object.entries(host.labels ?? {}).map((pair) => pair.join('='))

/** @param {Visit} visit */
export function hostsPage(visit) {
  const { signal, query } = visit
  return [
    heading('Hosts'),
    h('div', { class: 'toolbar' }, searchBox(visit, 'Search by name, ID, address or label')),
    live(signal, 3000, () => get(signal, ['hosts']), (/** @type {Page<Host>} */ { items }) => {
      const hosts = items.filter((host) => [host.hostname, host.id, host.address, ...labelsOf(host)].some((text) => text.includes(query.q ?? '')))
        .sort((a, b) => a.hostname.localeCompare(b.hostname, 'en', { numeric: true }))
      if (hosts.length === 0) return h('div', { class: 'card' }, empty('No hosts', query.q ? 'No host matches the search.' : 'No host has joined the cluster yet.'))
      /** @param {(host: Host) => number} of */
      const sum = (of) => hosts.reduce((total, host) => total + of(host), 0)
      return [
        h('div', { class: 'figures' },
          figure('Ready', number(sum((host) => Number(host.ready))), `of ${count(hosts.length, 'host')}`),
          figure('Sandboxes', number(sum((host) => host.sandboxes)), `of at most ${number(sum((host) => host.max_sandboxes))}`),
          figure('CPUs', number(sum((host) => host.cpu_count))),
          figure('Memory available', bytes(MiB * sum((host) => host.memory_available_mb)), `of ${bytes(MiB * sum((host) => host.memory_mb))}`)),
        h('div', { class: 'card' }, table(hosts, (host) => host.id, [
          ['Host', (host) => [h('strong', {}, host.hostname), h('small', {}, [host.id, host.class.vmm, ...labelsOf(host)].filter(Boolean).join(' · '))], 'wide'],
          ['State', (host) => [hostStatus(host), h('small', {}, explain(host))]],
          ['Sandboxes', (host) => number(host.sandboxes), 'number'],
          ['Memory used', memoryMeter],
          ['Disk used', (host) => useMeter(host.disk_mb, host.disk_available_mb)],
          ['', actions, 'number'],
        ])),
      ]
    }),
  ]
}

/** @param {Host} host */
function explain({ fault, drain }) {
  if (fault || drain?.blocked) return message(fault || drain?.blocked)
  if (!drain || drain.done) return ''
  const left = [drain.sandboxes && count(drain.sandboxes, 'sandbox', 'sandboxes'), drain.uploads && count(drain.uploads, 'upload'), drain.building && 'a build']
  return left.some(Boolean) ? `Waiting for ${left.filter(Boolean).join(', ')}` : ''
}

/** @param {Host} host */
function actions(host) {
  /**
   * @param {string} verb
   * @param {string} text
   * @param {string} outcome
   */
  const action = (verb, text, outcome) => h('button', {
    class: 'small', 'data-key': verb,
    onclick: () => ask({ title: `${verb} ${host.hostname}?`, text, verb, danger: verb === 'Drain' }, async () => {
      await post(['hosts', host.id, verb.toLowerCase()])
      return `${host.hostname} ${outcome}.`
    }),
  }, verb)
  return h('span', { class: 'row end' },
    host.cordoned
      ? action('Uncordon', `Host ${host.id} takes new sandboxes again, and stops any drain.`, 'is back in service')
      : action('Cordon', `Host ${host.id} takes no new sandboxes. Those that it has keep running.`, 'is cordoned'),
    !host.drain && action('Drain', `Host ${host.id} takes no new sandboxes, and its running ones move to other hosts. Each stops briefly while it moves.`, 'is draining'))
}
