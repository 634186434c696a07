// Light and dark. The console follows the system unless its user has chosen.

import { h } from '../lib/dom.js'

const item = 'warren.theme'

export function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(item) ?? 'system'
}

export function themeMenu() {
  const options = [['system', 'System theme'], ['light', 'Light theme'], ['dark', 'Dark theme']]
  const menu = h('select', { class: 'quiet', 'aria-label': 'Theme' },
    options.map(([value, label]) => h('option', { value, selected: value === localStorage.getItem(item) }, label)))
  menu.onchange = () => {
    localStorage.setItem(item, menu.value)
    applyTheme()
  }
  return menu
}
