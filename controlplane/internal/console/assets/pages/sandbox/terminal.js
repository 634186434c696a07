// A shell in a sandbox.

/** @import { Visit } from '../../lib/router.js' */
import { post } from '../../lib/api.js'
import { h, update } from '../../lib/dom.js'
import { message } from '../../lib/format.js'
import { rest } from '../../lib/wait.js'
import { runShell } from '../../terminal/session.js'
import { Terminal } from '../../terminal/view.js'
import { placeholder } from '../../ui/live.js'
import { empty } from '../../ui/parts.js'
import { notRunning, readSandbox } from './read.js'

/** Typing keeps the deadline this far off. */
const keepAliveSeconds = 300

/**
 * @param {Visit} visit
 * @param {string} id
 */
export function terminalTab({ signal }, id) {
  const element = h('div', { class: 'card' }, placeholder())
  let open = false

  async function connect() {
    if (open) return
    open = true
    const footer = h('footer', { class: 'pager' })
    /** @param {string} text */
    const over = (text) => update(footer, h('span', { role: 'status' }, text), h('button', { onclick: connect }, 'Open a new shell'))
    try {
      const sandbox = await readSandbox(signal, id)
      if (sandbox?.state === 'running') {
        const terminal = new Terminal(signal)
        update(footer, h('span', { class: 'muted' }, 'The shell ends when you leave this page.'), h('span', { class: 'muted' }, h('kbd', {}, 'Shift+Tab'), ' leaves the terminal'))
        element.replaceChildren(terminal.element, footer)
        terminal.fit()
        terminal.focus()
        over(`The shell has ended: ${await runShell(sandbox, terminal, signal)}.`)
      } else {
        element.replaceChildren(notRunning(sandbox, 'terminal'))
      }
    } catch (error) {
      if (footer.isConnected) over(message(error))
      else element.replaceChildren(empty('The terminal could not be opened', message(error), h('button', { onclick: connect }, 'Try again')))
    }
    open = false
  }

  // After a resume there is a guest again. The output of a shell that has ended stays until its user asks for a new one.
  addEventListener('warren:refresh', () => {
    if (!element.querySelector('.terminal')) void connect()
  }, { signal })
  void connect()
  void keepAlive(element, id, signal)
  return element
}

/**
 * Puts the deadline off while somebody types, and leaves a later one alone.
 * @param {HTMLElement} element
 * @param {string} id
 * @param {AbortSignal} signal
 */
async function keepAlive(element, id, signal) {
  let typed = false
  element.addEventListener('keydown', () => (typed = true))
  for (; !signal.aborted; await rest(10_000, signal)) {
    if (!typed) continue
    typed = false
    try {
      const sandbox = await readSandbox(signal, id)
      if (sandbox?.state === 'running' && Date.parse(sandbox.deadline ?? '') - Date.now() < 1000 * (keepAliveSeconds - 60)) {
        await post(['sandboxes', id, 'timeout'], { timeout_seconds: keepAliveSeconds })
      }
    } catch {
      typed = true // so the next round tries again
    }
  }
}
