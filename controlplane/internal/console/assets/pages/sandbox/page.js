// The page of one sandbox: its heading and actions, and the tab that the address names.

/** @import { Content } from '../../lib/dom.js' */
/** @import { Visit } from '../../lib/router.js' */
import { h } from '../../lib/dom.js'
import { size } from '../../lib/format.js'
import { address } from '../../lib/router.js'
import { live } from '../../ui/live.js'
import { empty, heading, time } from '../../ui/parts.js'
import { sandboxStatus } from '../../ui/states.js'
import { lineageCard } from '../lineage.js'
import { actionsFor } from './actions.js'
import { changesTab } from './changes.js'
import { filesTab } from './files.js'
import { readRecord, readSandbox } from './read.js'
import { summaryTab } from './summary.js'
import { terminalTab } from './terminal.js'

/** @type {[string | undefined, string, (visit: Visit, id: string) => Content][]} */
const tabs = [
  [undefined, 'Summary', summaryTab],
  ['lineage', 'Lineage', ({ signal }, id) => lineageCard(signal, () => id)],
  ['files', 'Files', filesTab],
  ['changes', 'Changes', changesTab],
  ['terminal', 'Terminal', terminalTab],
]

/** @param {Visit} visit */
export function sandboxPage(visit) {
  const { signal, path: [, id, tab] } = visit
  const draw = tabs.find(([name]) => name === tab)?.[2]
  const rest = h('div', { class: 'stack' },
    h('nav', { class: 'tabs', 'aria-label': 'Sandbox' }, tabs.map(([name, label]) =>
      h('a', { href: address(['sandboxes', id, ...(name ? [name] : [])]), 'aria-current': name === tab && 'page', 'data-focus': label }, label))),
    draw ? draw(visit, id) : empty('Not found', 'A sandbox has no such page.'))
  /** @type {() => Promise<import('../../../wire.js').Sandbox>} */
  const load = async () => (await readSandbox(signal, id)) ?? readRecord(signal, id)
  const top = live(signal, 3000, load, (sb) =>
    heading(id, {
      parent: ['Sandboxes', address(['sandboxes'])], beside: sandboxStatus(sb), actions: actionsFor(sb),
      about: [sb.template_name || sb.template_id, ` · ${size(sb)}`, sb.deadline && [sb.auto_pause ? ' · pauses ' : ' · ends ', time(sb.deadline)]],
    }))
  return [h('div', { class: 'subject' }, top), rest]
}
