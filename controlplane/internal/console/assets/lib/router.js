// Addresses. All that a page shows follows from its address, so that one can be shared.

const base = '/console'

/** @typedef {Record<string, string | number | undefined>} Query */

/**
 * What a page is drawn from.
 * @typedef {object} Visit
 * @property {string[]} path The parts of the address after /console.
 * @property {Record<string, string | undefined>} query
 * @property {AbortSignal} signal It ends when the user leaves the page.
 */

/**
 * Makes a path with a query. Each part is escaped, and empty parameters are left out.
 * @param {string[]} parts
 * @param {Query} query
 */
export function joinPath(parts, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== '')
  const search = new URLSearchParams(given.map(([name, value]) => [name, String(value)])).toString()
  return parts.map((part) => '/' + encodeURIComponent(part)).join('') + (search && '?' + search)
}

/**
 * Returns the address of one of the console's pages.
 * @param {string[]} parts
 * @param {Query} [query]
 */
export const address = (parts, query) => base + joinPath(parts, query)

/**
 * Returns the address of the same page with some parameters changed.
 * @param {Visit} visit
 * @param {Query} changes
 */
export const varied = (visit, changes) => address(visit.path, { ...visit.query, ...changes })

/** @param {string} to */
export function go(to) {
  if (to !== location.pathname + location.search) history.pushState(null, '', to)
  dispatchEvent(new PopStateEvent('popstate'))
}

/** @param {string} part */
function unescaped(part) {
  try {
    return decodeURIComponent(part)
  } catch {
    return part
  }
}

/**
 * Calls show now, and whenever the address changes.
 * @param {(visit: Visit) => void} show
 */
export function follow(show) {
  let leaving = new AbortController()
  const visit = () => {
    leaving.abort()
    leaving = new AbortController()
    const path = location.pathname.slice(base.length).split('/').filter(Boolean).map(unescaped)
    show({ path, query: Object.fromEntries(new URLSearchParams(location.search)), signal: leaving.signal })
  }
  addEventListener('popstate', visit)
  addEventListener('click', (event) => {
    const href = event.target instanceof Element ? event.target.closest('a')?.getAttribute('href') : undefined
    if (!href?.startsWith(base) || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return
    event.preventDefault()
    go(href)
  })
  visit()
}
