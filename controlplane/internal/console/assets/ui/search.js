/** @import { Visit } from '../lib/router.js' */
import { h } from '../lib/dom.js'
import { message } from '../lib/format.js'
import { go, varied } from '../lib/router.js'
import { metadataFilter } from '../lib/search.js'
import { icon } from './icons.js'

/**
 * A box whose text is the address's parameter q.
 * @param {Visit} visit
 * @param {string} hint
 * @param {(text: string) => string} [addressFor] It throws to refuse the text.
 */
export function searchBox(visit, hint, addressFor = (q) => varied(visit, { q, page: undefined })) {
  const input = h('input', { type: 'search', value: visit.query.q, placeholder: hint, 'aria-label': hint, spellcheck: 'false', 'data-focus': 'search' })
  const form = h('form', { class: 'search', role: 'search' }, icon('search'), input, h('kbd', { 'aria-hidden': 'true' }, '/'))
  input.oninput = () => input.setCustomValidity('')
  form.onsubmit = (event) => {
    event.preventDefault()
    try {
      go(addressFor(input.value.trim()))
    } catch (error) {
      input.setCustomValidity(message(error))
      input.reportValidity()
    }
  }
  return form
}

/**
 * A box that searches by metadata. A single word opens the item with that ID.
 * @param {Visit} visit
 * @param {string} hint
 */
export const metadataSearchBox = (visit, hint) =>
  searchBox(visit, hint, (q) => {
    if (/^\w[\w.:-]*$/.test(q)) return varied({ ...visit, path: [...visit.path, q], query: {} }, {})
    metadataFilter(q)
    return varied(visit, { q, page: undefined })
  })

/**
 * A menu that sets one parameter of the address.
 * @param {Visit} visit
 * @param {string} label
 * @param {string} parameter
 * @param {[string, string][]} options Values and labels.
 */
export function filterMenu(visit, label, parameter, options) {
  const menu = h('select', { 'aria-label': label, 'data-focus': parameter },
    options.map(([value, text]) => h('option', { value, selected: value === visit.query[parameter] }, text)))
  menu.onchange = () => go(varied(visit, { [parameter]: menu.value, page: undefined }))
  return menu
}
