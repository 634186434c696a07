/** @import { Page, Policy, Pool, Template } from '../../wire.js' */
/** @import { Visit } from '../lib/router.js' */
import { get } from '../lib/api.js'
import { number } from '../lib/format.js'
import { live } from '../ui/live.js'
import { card, code, empty, heading, link, meter, muted } from '../ui/parts.js'
import { table } from '../ui/table.js'

/** @param {Pool} pool */
export const warmMeter = ({ spec, status }) => meter(status.ready, spec.warm, `${number(status.ready)} of ${number(spec.warm)}`, false)

export const noPools = () => empty('No pools', ['A ', code('warren_pool'), ' in Terraform keeps sandboxes of a template warm.'])

/** @param {string | number | undefined} value */
const orDash = (value) => value || muted('–')

/** @param {Visit} visit */
export function poolsPage({ signal }) {
  const load = () => /** @type {Promise<[Page<Pool>, Page<Policy>, Page<Template>]>} */ (
    Promise.all(['pools', 'snapshot-policies', 'templates'].map((name) => get(signal, [name]))))
  return [
    heading('Pools', { about: 'Read-only here. Declare pools and their policies with Terraform.' }),
    live(signal, 5000, load, ([pools, policies, templates]) => {
      const names = new Map([...policies.items, ...templates.items].map(({ id, spec }) => [id, spec.name]))
      return [
        card('Pools', '', pools.items.length === 0 ? noPools() : table(pools.items, (pool) => pool.id, [
          ['Pool', ({ spec }) => spec.name],
          ['Template', ({ spec }) => link(['templates', spec.template_id], names.get(spec.template_id) ?? code(spec.template_id))],
          ['Policy', ({ spec }) => orDash(names.get(spec.snapshot_policy_id ?? ''))],
          ['Hosts', ({ spec }) => code(Object.entries(spec.host_selector ?? {}).map((pair) => pair.join('=')).join(' ')) || muted('Any')],
          ['In use', ({ spec, status }) => [number(status.in_use), spec.max_sandboxes ? muted(` of ${number(spec.max_sandboxes)}`) : ''], 'number'],
          ['Warm', warmMeter],
        ])),
        card('Snapshot policies', '', policies.items.length === 0
          ? empty('No policies', ['A ', code('warren_snapshot_policy'), ' says when a pool’s sandboxes are paused and captured.'])
          : table(policies.items, (policy) => policy.id, [
            ['Policy', ({ spec }) => spec.name],
            ['Snapshot every', ({ spec }) => orDash(spec.interval)],
            ['Keep last', ({ spec }) => orDash(spec.keep_last)],
            ['Keep for', ({ spec }) => orDash(spec.max_age)],
            ['Pause when idle for', ({ spec }) => orDash(spec.pause_after_idle)],
            ['If the host is lost', ({ spec }) => (spec.on_host_loss === 'restore' ? 'Restore' : 'End')],
          ])),
      ]
    }),
  ]
}
