/** @import { BuildLog, Template } from '../../wire.js' */
/** @import { Visit } from '../lib/router.js' */
import { get } from '../lib/api.js'
import { h, update } from '../lib/dom.js'
import { MiB, bytes, duration, message, size } from '../lib/format.js'
import { isOperator } from '../lib/roles.js'
import { address, varied } from '../lib/router.js'
import { rest } from '../lib/wait.js'
import { live, refresh } from '../ui/live.js'
import { card, code, empty, facts, heading, muted, notice, time } from '../ui/parts.js'
import { buildStatus } from '../ui/states.js'
import { table } from '../ui/table.js'
import { sourceOf } from './templates.js'

const maxLogLines = 5000

/** @param {Visit} visit */
export function templatePage(visit) {
  const { signal, query, path: [, ref] } = visit
  const load = async () => {
    /** @type {Template} */
    const template = await get(signal, ['templates', ref])
    return { template, shown: template.tags?.find((tagged) => tagged.spec.name === query.tag) ?? template }
  }
  const log = isOperator()
    ? followLog(signal, ref, async () => (await load()).shown.build.build_id)
    : empty('Your key may not see this', 'Build logs need a key with the role operator.')
  return [live(signal, 3000, load, ({ template, shown }) => drawTemplate(visit, template, shown)), card('Build log', '', log)]
}

/**
 * @param {Visit} visit
 * @param {Template} template
 * @param {Template} shown The template itself, or one of its tags.
 */
function drawTemplate(visit, template, shown) {
  const { spec, effective, build } = shown
  const recipe = [spec.dockerfile?.trimEnd(), ...(spec.run ?? [])].filter(Boolean).join('\n')
  const took = build.finished_at && `, in ${duration(Date.parse(build.finished_at) - Date.parse(build.started_at))}`
  return [
    heading(spec.name, {
      parent: ['Templates', address(['templates'])], beside: buildStatus(build),
      actions: h('a', { class: 'button', href: address(['sandboxes'], { template: spec.name }) }, 'Its sandboxes'),
    }),
    build.failure && notice('bad', h('strong', {}, 'The build failed. '), shown.active_build_id && 'Sandboxes start from the one before it.', h('samp', {}, build.failure)),
    h('div', { class: 'grid' },
      card('Details', '', facts([
        ['ID', code(shown.id)], ['From', sourceOf(shown)],
        ['Size', effective.cpu_count > 0 && `${size(effective)} · ${bytes(effective.disk_mb * MiB)} disk`],
        ['Init', effective.init], ['Start command', code(effective.start_command)], ['Ready command', code(effective.ready_command)],
        // Values can be secrets, and screens get shared.
        ['Variables', code(Object.keys(effective.env ?? {}).join(' '))],
        [build.finished_at ? 'Finished' : 'Began', build.status !== 'none' && [time(build.finished_at ?? build.started_at), took]],
      ])),
      recipe && card('Steps', '', h('pre', { class: 'text short', tabindex: 0 }, recipe)),
      template.tags && card('Tags', '', table([template, ...template.tags], (t) => t.id, [
        ['Name', (t) => (t === shown ? t.spec.name : h('a', { href: varied(visit, { tag: t === template ? undefined : t.spec.name }) }, t.spec.name)), 'wide'],
        ['Latest build', (t) => buildStatus(t.build)], ['Updated', (t) => muted(time(t.updated_at)), 'number'],
      ]))),
  ]
}

/** Removes the colours and the redrawn progress that programs print for a terminal. @param {string} line */
const plainText = (line) => line.replace(/\p{Cc}\[[\d;?]*[A-Za-z]/gu, '').replace(/^.*\r(?!$)/s, '')

/**
 * Shows the log of the latest build as it grows, and begins again when there is a newer build.
 * @param {AbortSignal} signal
 * @param {string} template
 * @param {() => Promise<string>} findBuild
 */
function followLog(signal, template, findBuild) {
  const lines = h('pre', { class: 'text log', tabindex: 0, role: 'log' })
  const state = h('footer', { class: 'pager muted' }, 'Loading…')
  let [build, offset, complete] = ['', 0, false]

  async function readMore() {
    const latest = await findBuild()
    if (latest !== build) {
      ;[build, offset, complete] = [latest, 0, false]
      lines.replaceChildren()
    }
    if (!build || complete) return
    /** @type {BuildLog} */
    const log = await get(signal, ['templates', template, 'builds', build, 'log'], { offset, wait: 10 })
    const following = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 8
    lines.append(...log.lines.map((line) => h('span', {}, plainText(line) + '\n')))
    while (lines.childElementCount > maxLogLines) lines.firstChild?.remove()
    if (following) lines.scrollTop = lines.scrollHeight
    offset += log.lines.length
    if ((complete = log.complete)) refresh()
  }

  async function follow() {
    while (!signal.aborted) {
      let busy = false
      try {
        await readMore()
        busy = build !== '' && !complete
        const cut = offset > maxLogLines ? ` Only the last ${maxLogLines} lines are shown.` : ''
        update(state, (busy ? 'The build is running. New lines appear as they come.' : offset ? 'This is the end of the log.' : 'There is no log.') + cut)
      } catch (error) {
        update(state, message(error))
      }
      await rest(busy ? 200 : 3000, signal)
    }
  }

  void follow()
  return [lines, state]
}
