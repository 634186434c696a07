// The small parts that pages are made of.

/** @import { Content } from '../lib/dom.js' */
/** @import { Visit } from '../lib/router.js' */
import { h } from '../lib/dom.js'
import { dateTime, relative } from '../lib/format.js'
import { address, varied } from '../lib/router.js'
import { searchFor } from '../lib/search.js'

/** @typedef {'good' | 'warn' | 'bad' | 'info' | 'plain'} Tone */

/**
 * The top of a page. It also names the browser's tab.
 * @param {string} title
 * @param {{parent?: [string, string], beside?: Content, about?: Content, actions?: Content}} more The parent is a label and an address.
 */
export function heading(title, { parent, beside, about, actions } = {}) {
  document.title = `${title} · Warren`
  return h('header', { class: 'heading' },
    h('div', {},
      parent && h('a', { class: 'parent', href: parent[1] }, parent[0]),
      h('div', { class: 'row' }, h('h1', {}, title), beside),
      about && h('p', { class: 'muted' }, about)),
    h('div', { class: 'row' }, actions))
}

/**
 * @param {string} title
 * @param {Content} aside It stands at the right of the title.
 * @param {Content[]} content
 */
export const card = (title, aside, ...content) =>
  h('section', { class: 'card', 'data-key': title, 'aria-label': title }, h('header', {}, h('h2', {}, title), h('div', { class: 'row muted' }, aside)), ...content)

/**
 * @param {string} title
 * @param {Content} text
 * @param {Content} [action]
 */
export const empty = (title, text, action) => h('div', { class: 'empty', 'data-key': title }, h('strong', {}, title), h('p', {}, text), action)

/**
 * @param {Tone} tone
 * @param {Content[]} content
 */
export const notice = (tone, ...content) => h('p', { class: `notice ${tone}`, role: 'status' }, ...content)

/**
 * @param {Tone} tone
 * @param {string} label
 */
export const status = (tone, label) => h('span', { class: `status ${tone}` }, label)

/**
 * @param {string} label
 * @param {Content} value
 * @param {Content} [note]
 */
export const figure = (label, value, note) =>
  h('div', { class: 'figure', role: 'group', 'aria-label': label }, h('span', { class: 'muted' }, label), h('strong', {}, value), h('small', {}, note))

/** Lists names and values, without those that have no value. @param {[string, Content][]} pairs */
export const facts = (pairs) =>
  h('dl', { class: 'facts' }, pairs.filter(([, value]) => value || value === 0).map(([name, value]) => h('div', { 'data-key': name }, h('dt', {}, name), h('dd', {}, value))))

/** @param {string | undefined} at */
export const time = (at) => at && h('time', { datetime: at, title: dateTime(at) }, relative(at))

/** @param {Content} text */
export const code = (text) => text && h('code', {}, text)

/** @param {Content} text */
export const muted = (text) => h('span', { class: 'muted' }, text)

/**
 * @param {string[]} path
 * @param {Content} label
 */
export const link = (path, label) => h('a', { href: address(path) }, label)

/**
 * Shows how much of something is in use.
 * @param {number} used
 * @param {number} total
 * @param {string} label
 * @param {boolean} fullIsBad
 */
export function meter(used, total, label, fullIsBad = true) {
  const share = total > 0 ? Math.min(1, Math.max(0, used / total)) : 0
  const bar = h('i', { class: fullIsBad && share > 0.9 && 'high', style: `width: ${(100 * share).toFixed(1)}%` })
  return h('span', { class: 'meter' }, h('span', { class: 'track', 'aria-hidden': 'true' }, bar), label)
}

/**
 * Shows metadata. Each pair leads to a search for it.
 * @param {Record<string, string> | undefined} pairs
 * @param {(search: string) => string} to
 * @param {number} most
 */
export function chips(pairs, to, most = Infinity) {
  const all = Object.entries(pairs ?? {})
  return all.length > 0 && h('span', { class: 'chips' },
    all.slice(0, most).map(([key, value]) =>
      h('a', { class: 'chip', href: to(searchFor(key, value)), title: `${key}=${value}` }, h('bdi', { class: 'muted' }, key), '=', h('bdi', {}, value))),
    all.length > most && muted(`+${all.length - most}`))
}

/**
 * Links that set one parameter of the address.
 * @param {Visit} visit
 * @param {string} label
 * @param {string} parameter
 * @param {[string, string][]} options Values and labels.
 * @param {{usual?: string, cleared?: Record<string, undefined>}} more The usual value is the one without the parameter, by default
 * the first. A change removes the cleared parameters.
 */
export function choices(visit, label, parameter, options, { usual = options[0][0], cleared } = {}) {
  const chosen = visit.query[parameter] ?? usual
  return h('nav', { class: 'choices', 'aria-label': label }, options.map(([value, text]) =>
    h('a', {
      href: varied(visit, { ...cleared, page: undefined, [parameter]: value === usual ? undefined : value }),
      'aria-current': value === chosen && 'true', 'data-focus': `${parameter} ${value}`,
    }, text)))
}
