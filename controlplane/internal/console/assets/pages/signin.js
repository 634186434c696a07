/** @import { Key } from '../../wire.js' */
import { identify } from '../lib/api.js'
import { h, update } from '../lib/dom.js'
import { message } from '../lib/format.js'
import { apiKey, askOtherTabs, keepKey, takeEndReason } from '../lib/session.js'
import { field } from '../ui/dialog.js'
import { code, notice } from '../ui/parts.js'
import { brand } from '../ui/shell.js'

/** This long, the form waits for another tab's key, so that it does not flash. */
const otherTabsWaitMS = 150

/**
 * Returns the record of a working key: this tab's, another tab's, or the one that the user types.
 * @returns {Promise<Key>}
 */
export function signIn() {
  return new Promise((resolve) => {
    const reason = takeEndReason()
    const problem = h('div', { class: 'stack', role: 'alert' }, reason && notice('bad', message(reason)))
    const input = h('input', { type: 'password', required: true, autocomplete: 'off', placeholder: 'e2b_…', spellcheck: 'false' })
    const form = h('form', { class: 'card stack' },
      brand(), h('h1', {}, 'Sign in'), field('API key', input), problem, h('button', { class: 'primary' }, 'Sign in'),
      h('p', { class: 'muted' }, 'The console can do what the key can. If you run ', code('warren dev'), ', get its key from ', code('warren env'), '.'))
    let state = /** @type {'idle' | 'checking' | 'done'} */ ('idle')

    function showForm() {
      if (state !== 'idle') return
      if (!form.isConnected) document.body.replaceChildren(h('main', { class: 'signin' }, form))
      document.title = 'Sign in · Warren'
      input.focus()
    }

    /** @param {string} key */
    async function attempt(key) {
      if (state !== 'idle') return
      state = 'checking'
      try {
        const record = await identify(key)
        state = 'done'
        keepKey(key)
        resolve(record)
      } catch (error) {
        state = 'idle'
        // If Warren is only out of reach, Enter tries the same key again.
        input.value = key
        update(problem, notice('bad', message(error)))
        showForm()
        input.select()
      }
    }

    form.onsubmit = (event) => {
      event.preventDefault()
      void attempt(input.value.trim())
    }
    if (apiKey()) void attempt(apiKey())
    else if (reason === undefined) askOtherTabs((key) => void attempt(key))
    setTimeout(showForm, otherTabsWaitMS)
  })
}
