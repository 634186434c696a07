// A part of a page that loads, and then keeps itself up to date.

/** @import { Content } from '../lib/dom.js' */
import { ApiError } from '../lib/api.js'
import { h, update } from '../lib/dom.js'
import { message } from '../lib/format.js'
import { rest } from '../lib/wait.js'
import { empty, notice } from './parts.js'

/** Makes every live part load again now, as after a change. */
export function refresh() {
  dispatchEvent(new Event('warren:refresh'))
}

/**
 * Shows a placeholder, and then the data or the error. If a later load fails, the last data stays, under a warning.
 * @template T
 * @param {AbortSignal} signal
 * @param {number} everyMS The time between loads. With 0 it loads once.
 * @param {() => Promise<T>} load
 * @param {(data: T) => Content} draw
 */
export function live(signal, everyMS, load, draw) {
  const problem = h('div', { class: 'stack' })
  const body = h('div', { class: 'stack' }, placeholder())
  const element = h('div', { class: 'stack live', 'aria-busy': 'true' }, problem, body)
  let shown = false
  let newest = 0

  async function reload() {
    const turn = ++newest
    try {
      const data = await load()
      if (turn !== newest) return
      update(body, draw(data))
      update(problem)
      shown = true
    } catch (error) {
      if (turn !== newest || signal.aborted) return
      if (shown) update(problem, notice('warn', `This is no longer up to date. ${message(error)}`))
      else update(body, failure(error, reload))
    }
    element.removeAttribute('aria-busy')
  }

  async function poll() {
    do {
      await reload()
      if (everyMS) await rest(everyMS, signal)
    } while (everyMS && !signal.aborted)
  }

  addEventListener('warren:refresh', () => void reload(), { signal })
  void poll()
  return element
}

export const placeholder = () => h('div', { class: 'placeholder', role: 'status', 'aria-label': 'Loading', 'data-key': 'loading' }, h('i'), h('i'), h('i'))

/**
 * @param {unknown} error
 * @param {() => unknown} retry
 */
function failure(error, retry) {
  const status = error instanceof ApiError ? error.status : undefined
  if (status === 403) return empty('Your key may not see this', message(error))
  if (status === 404) return empty('Not found', message(error))
  return h('div', { role: 'alert', 'data-key': 'failure' }, empty('This could not be loaded', message(error), h('button', { onclick: retry }, 'Try again')))
}
