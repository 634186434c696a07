// The frame around every page: the navigation, and the key that signed in.

/** @import { Content } from '../lib/dom.js' */
/** @import { Visit } from '../lib/router.js' */
/** @import { Icon } from './icons.js' */
import { h, update } from '../lib/dom.js'
import { me } from '../lib/roles.js'
import { address, follow } from '../lib/router.js'
import { signOut } from '../lib/session.js'
import { toasts } from './dialog.js'
import { icon } from './icons.js'
import { listenForShortcuts, showShortcuts } from './shortcuts.js'
import { themeMenu } from './theme.js'

/**
 * An entry of the navigation. Its key follows "g" in a shortcut.
 * @typedef {{label: string, path: string[], icon: Icon, key: string}} Section
 */

export const brand = () => h('span', { class: 'brand' }, h('img', { src: address(['assets', 'icon.svg']), alt: '' }), 'Warren')

/**
 * @param {Section[]} sections
 * @param {(visit: Visit) => Content} draw
 */
export function runShell(sections, draw) {
  const links = h('nav', { 'aria-label': 'Sections' })
  const main = h('main', { tabindex: -1 })
  const account = h('footer', {},
    h('p', {}, h('strong', {}, `Team ${me.team}`), h('span', { class: 'muted', title: me.name }, `Signed in as ${me.role}`)),
    themeMenu(),
    h('button', { class: 'quiet', onclick: () => showShortcuts(sections) }, 'Shortcuts', h('kbd', {}, '?')),
    h('button', { class: 'quiet', onclick: signOut }, 'Sign out'))
  const skip = h('button', { class: 'skip', onclick: () => main.focus() }, 'Skip to the page')
  document.body.replaceChildren(skip, h('aside', {}, brand(), links, account), main, toasts)
  listenForShortcuts(sections)

  follow((visit) => {
    update(links, sections.map((section) =>
      h('a', { href: address(section.path), 'aria-current': section.path[0] === visit.path[0] && 'page' }, icon(section.icon), section.label)))
    // A control that has changed the address is drawn anew, and its data-focus says which one takes the focus over.
    const focused = document.activeElement?.getAttribute('data-focus')
    main.replaceChildren(h('div', { class: 'stack' }, draw(visit)))
    const successor = focused ? main.querySelector(`[data-focus="${CSS.escape(focused)}"]`) : null
    ;(successor instanceof HTMLElement ? successor : main).focus({ preventScroll: true })
    if (successor instanceof HTMLInputElement) successor.setSelectionRange(successor.value.length, successor.value.length)
    scrollTo(0, 0)
  })
}
