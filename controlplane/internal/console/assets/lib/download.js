import { h } from './dom.js'

/**
 * Has the browser save data as a file.
 * @param {string} name
 * @param {Blob} data
 */
export function download(name, data) {
  // A blob's address has the console's origin. With this type, a browser never shows what is at it.
  const href = URL.createObjectURL(new Blob([data], { type: 'application/octet-stream' }))
  h('a', { href, download: name }).click()
  setTimeout(() => URL.revokeObjectURL(href), 60_000)
}
