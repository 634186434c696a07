// What can be done to a sandbox. Each action asks first.

/** @import { ForkResult, Page, Sandbox, Snapshot } from '../../../wire.js' */
import { list, post, remove } from '../../lib/api.js'
import { h } from '../../lib/dom.js'
import { count, dateTime, message } from '../../lib/format.js'
import { address, go } from '../../lib/router.js'
import { ask, field, toast } from '../../ui/dialog.js'

/** @param {Sandbox} sandbox */
export function actionsFor(sandbox) {
  const [running, paused] = [sandbox.state === 'running', sandbox.state === 'paused']
  const awake = running || Boolean(sandbox.dozing)
  /** @type {[string, boolean, (sandbox: Sandbox) => unknown][]} */
  const actions = [
    ['Resume', paused, askToResume], ['Pause', awake, askToPause], ['Fork', awake, askToFork], ['Snapshot', awake, askToSnapshot],
    ['Roll back', running || paused, askToRollBack], ['Delete', running || paused, askToDelete],
  ]
  return actions.map(([label, possible, act]) =>
    possible && h('button', { class: label === 'Delete' && 'risky', 'data-key': label, onclick: () => act(sandbox) }, label))
}

const minutesField = () => field('Minutes until the deadline', h('input', { name: 'minutes', type: 'number', min: 1, value: 15, required: true }))

/** @param {Sandbox} sandbox */
export function askToResume({ id }) {
  ask({ title: 'Resume this sandbox?', text: 'It goes on from where it was paused.', fields: minutesField(), verb: 'Resume' }, async (value) => {
    await post(['sandboxes', id, 'resume'], { timeout_seconds: 60 * Number(value('minutes')) })
    return 'The sandbox is running.'
  })
}

/** @param {Sandbox} sandbox */
function askToPause({ id }) {
  ask({ title: 'Pause this sandbox?', text: 'Its memory and disk are kept. Whoever uses it loses their connections.', verb: 'Pause' }, async () => {
    await post(['sandboxes', id, 'pause'])
    return 'The sandbox is paused.'
  })
}

/** @param {Sandbox} sandbox */
function askToFork({ id }) {
  const fields = [field('Number of forks', h('input', { name: 'count', type: 'number', min: 1, max: 100, value: 1, required: true })), minutesField()]
  ask({ title: 'Fork this sandbox', text: 'Each fork starts with the same files, memory and processes.', fields, verb: 'Fork' }, async (value) => {
    /** @type {Page<ForkResult>} */
    const { items } = await post(['sandboxes', id, 'fork'], { count: Number(value('count')), timeout_seconds: 60 * Number(value('minutes')) })
    const errors = items.flatMap(({ error }) => (error ? [error.message] : []))
    if (errors.length > 0) throw new Error(`${items.length - errors.length} of ${count(items.length, 'fork')} started. The others failed: ${errors[0]}`)
    go(address(['sandboxes', id, 'lineage']))
    return `${count(items.length, 'fork')} started.`
  })
}

/** @param {Sandbox} sandbox */
function askToSnapshot({ id }) {
  const fields = field('Name, if you want one', h('input', { name: 'name', autocomplete: 'off', spellcheck: 'false' }))
  ask({ title: 'Take a snapshot', text: 'It keeps the memory and the disk as they are now. The sandbox runs on.', fields, verb: 'Take snapshot' }, async (value) => {
    /** @type {Snapshot} */
    const snapshot = await post(['sandboxes', id, 'snapshots'], { name: value('name') })
    return `The snapshot ${snapshot.name || snapshot.id} is stored.`
  })
}

/** @param {Sandbox} sandbox */
async function askToRollBack({ id }) {
  /** @type {Page<Snapshot> | void} */
  const own = await list(undefined, ['snapshots'], { sandbox_id: id }).catch((/** @type {unknown} */ error) => toast(message(error)))
  if (!own) return
  const menu = h('select', { name: 'snapshot', autofocus: true }, own.items.map((s) => h('option', { value: s.id }, `${s.name || s.id} · ${dateTime(s.created_at)}`)))
  const fields = own.items.length > 0 ? field('Snapshot', menu)
    : field('It has no snapshot of its own. Give the name or ID of another', h('input', { name: 'snapshot', required: true, autocomplete: 'off' }))
  const text = 'Its memory and disk are replaced by the snapshot’s. What it has done since then is lost.'
  ask({ title: 'Roll this sandbox back?', text, fields, verb: 'Roll back', danger: true }, async (value) => {
    await post(['sandboxes', id, 'rollback'], { snapshot: value('snapshot') })
    return 'The sandbox is rolled back.'
  })
}

/** @param {Sandbox} sandbox */
function askToDelete({ id }) {
  const text = `The memory and the disk of ${id} are lost for good. Its snapshots, its forks and its record stay.`
  ask({ title: 'Delete this sandbox?', text, verb: 'Delete', danger: true }, async () => {
    await remove(['sandboxes', id])
    return 'The sandbox is deleted.'
  })
}
