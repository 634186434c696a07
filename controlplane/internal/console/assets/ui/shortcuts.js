// Keyboard shortcuts. None of them changes anything.

/** @import { Section } from './shell.js' */
import { h } from '../lib/dom.js'
import { address, go } from '../lib/router.js'
import { openDialog } from './dialog.js'

/** @param {Section[]} sections */
export function listenForShortcuts(sections) {
  let previous = ''
  addEventListener('keydown', (event) => {
    const target = event.target instanceof HTMLElement ? event.target : document.body
    if (event.key === 'Escape' && target.matches('main input')) {
      event.preventDefault() // or a search box would lose its text
      target.blur()
    }
    if (event.ctrlKey || event.metaKey || event.altKey || target.closest('input, textarea, select, dialog, .terminal')) return
    const section = previous === 'g' ? sections.find(({ key }) => key === event.key) : undefined
    previous = event.key
    if (section) go(address(section.path))
    else if (event.key === '/') focusSearch()
    else if (event.key === 'j' || event.key === 'k') moveAmongRows(event.key === 'j' ? 1 : -1)
    else if (event.key === '?') showShortcuts(sections)
    else return
    event.preventDefault()
  })
}

function focusSearch() {
  const find = () => /** @type {HTMLInputElement | null} */ (document.querySelector('input[type=search]'))
  if (!find()) go(address(['sandboxes']))
  find()?.focus()
  find()?.select()
}

/** @param {number} step */
function moveAmongRows(step) {
  const rows = Array.from(document.querySelectorAll('[data-row]')).filter((row) => row.querySelector('a, button'))
  const next = rows[rows.findIndex((row) => row.contains(document.activeElement)) + step]
  const target = next?.querySelector('a') ?? next?.querySelector('button')
  target?.focus()
}

/** @param {Section[]} sections */
export function showShortcuts(sections) {
  const all = [
    ['/', 'Search'], ['j', 'Go to the next row'], ['k', 'Go to the previous row'], ['Enter', 'Open the row'],
    ...sections.map(({ key, label }) => [`g ${key}`, label]), ['Shift+Tab', 'Leave the terminal'], ['?', 'Show this list'],
  ]
  const dialog = openDialog('Keyboard shortcuts',
    h('ul', { class: 'shortcuts' }, all.map(([keys, what]) => h('li', {}, what, h('span', {}, keys.split(' ').map((key) => h('kbd', {}, key)))))),
    h('div', { class: 'row end' }, h('button', { onclick: () => dialog.close() }, 'Close')))
}
