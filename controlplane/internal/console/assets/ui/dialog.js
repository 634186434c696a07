// Dialogs that ask before a change, and the messages that report one.

/** @import { Content } from '../lib/dom.js' */
import { h, update } from '../lib/dom.js'
import { message } from '../lib/format.js'
import { refresh } from './live.js'
import { notice } from './parts.js'

/**
 * Opens a modal dialog. Escape closes it, and so does a change of the address.
 * @param {string} title
 * @param {Content[]} content
 */
export function openDialog(title, ...content) {
  const dialog = h('dialog', { 'aria-label': title }, h('h2', {}, title), ...content)
  const close = () => dialog.close()
  addEventListener('popstate', close)
  dialog.onclose = () => {
    removeEventListener('popstate', close)
    dialog.remove()
  }
  document.body.append(dialog)
  dialog.showModal()
  return dialog
}

/**
 * Asks, and then makes a change. If that fails, the dialog stays open and says why.
 * @param {object} question
 * @param {string} question.title
 * @param {Content} question.text
 * @param {Content} [question.fields]
 * @param {string} question.verb
 * @param {boolean} [question.danger] Such a dialog begins with the focus on Cancel.
 * @param {(field: (name: string) => string) => Promise<string>} change It returns what to report.
 */
export function ask({ title, text, fields, verb, danger }, change) {
  const problem = h('div', { class: 'stack', role: 'alert' })
  const confirm = h('button', { class: danger ? 'danger' : 'primary', autofocus: !danger && !fields }, verb)
  const cancel = h('button', { type: 'button', autofocus: danger, onclick: () => dialog.close() }, 'Cancel')
  const form = h('form', { class: 'stack' }, h('p', { class: 'muted' }, text), fields, problem, h('div', { class: 'row end' }, cancel, confirm))
  const dialog = openDialog(title, form)
  form.onsubmit = async (event) => {
    event.preventDefault()
    const values = new FormData(form)
    confirm.disabled = true
    try {
      toast(await change((name) => /** @type {string | null} */ (values.get(name)) ?? ''))
      dialog.close()
    } catch (error) {
      if (dialog.open) update(problem, notice('bad', message(error)))
      else toast(message(error))
    }
    confirm.disabled = false
    refresh()
  }
}

/**
 * @param {string} label
 * @param {HTMLElement} input
 */
export const field = (label, input) => h('label', { class: 'field' }, label, input)

export const toasts = h('div', { class: 'toasts', role: 'status' })

/** @param {string} text */
export function toast(text) {
  const element = h('p', {}, text)
  toasts.replaceChildren(element)
  setTimeout(() => element.remove(), 6000)
}
