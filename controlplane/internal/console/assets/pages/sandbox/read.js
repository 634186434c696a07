/** @import { Sandbox, SandboxRecord } from '../../../wire.js' */
import { get, optional } from '../../lib/api.js'
import { h } from '../../lib/dom.js'
import { empty } from '../../ui/parts.js'
import { askToResume } from './actions.js'

/**
 * Returns undefined for a sandbox that was deleted.
 * @param {AbortSignal} signal
 * @param {string} id
 * @returns {Promise<Sandbox | undefined>}
 */
export const readSandbox = (signal, id) => optional(get(signal, ['sandboxes', id]))

/**
 * @param {AbortSignal} signal
 * @param {string} id
 * @returns {Promise<SandboxRecord>}
 */
export const readRecord = (signal, id) => get(signal, ['records', id])

/**
 * Says why a page that needs the guest has nothing to show. To look at a sandbox never wakes it.
 * @param {Sandbox | undefined} sandbox
 * @param {string} what
 */
export const notRunning = (sandbox, what) =>
  sandbox?.state === 'paused'
    ? empty('The sandbox is paused', `Resume it to use its ${what}.`, h('button', { onclick: () => askToResume(sandbox) }, 'Resume'))
    : empty('The sandbox has ended', `Its ${what} went with it.`)
