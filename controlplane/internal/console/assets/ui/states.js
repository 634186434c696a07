// How the states of sandboxes, builds and hosts are named and coloured.

/** @import { Build, End, Host } from '../../wire.js' */
/** @import { Tone } from './parts.js' */
import { status } from './parts.js'

/** @type {Map<string, [Tone, string]>} */
const sandboxStates = new Map([
  ['running', ['good', 'Running']], ['paused', ['info', 'Paused']], ['deleted', ['plain', 'Deleted']], ['timeout', ['plain', 'Timed out']],
  ['workload', ['bad', 'Workload fault']], ['platform', ['bad', 'Platform fault']], ['stored', ['info', 'Stored']], ['forgotten', ['plain', 'Record expired']],
])

/** Also shows the state of a snapshot in a lineage. @param {{state: string, dozing?: boolean, end?: End}} sandbox */
export function sandboxStatus({ state, dozing, end }) {
  if (dozing) return status('info', 'Dozing')
  const name = end?.cause || state
  return status(...(sandboxStates.get(name) ?? ['plain', name]))
}

/** @type {Record<Build['status'], [Tone, string]>} */
const buildStates = { building: ['info', 'Building'], ready: ['good', 'Ready'], failed: ['bad', 'Failed'], none: ['plain', 'No build'] }

/** @param {Build} build */
export const buildStatus = (build) => status(...buildStates[build.status])

/** @param {Host} host */
export function hostStatus(host) {
  if (host.lost) return status('bad', 'Lost')
  if (!host.ready) return status('bad', 'Not ready')
  if (host.drain) return host.drain.done ? status('plain', 'Drained') : status('warn', 'Draining')
  if (host.cordoned) return status('warn', 'Cordoned')
  return host.short_of ? status('warn', `Short of ${host.short_of.join(' and ')}`) : status('good', 'Ready')
}
