// A sandbox's files. Their names and contents are only ever shown as text.

/** @import { Entry, Sandbox } from '../../../wire.js' */
/** @import { Visit } from '../../lib/router.js' */
import { listDirectory, readFile, stat } from '../../lib/agent.js'
import { h } from '../../lib/dom.js'
import { download } from '../../lib/download.js'
import { MiB, bytes, count, dateTime, message } from '../../lib/format.js'
import { varied } from '../../lib/router.js'
import { toast } from '../../ui/dialog.js'
import { icon } from '../../ui/icons.js'
import { live } from '../../ui/live.js'
import { code, empty, muted } from '../../ui/parts.js'
import { pager, table } from '../../ui/table.js'
import { notRunning, readSandbox } from './read.js'

const maxShownBytes = MiB / 4
const maxDownloadBytes = 256 * MiB
const pageSize = 200

/** @param {Entry} entry */
const isDirectory = (entry) => entry.type === 'FILE_TYPE_DIRECTORY'

/**
 * @param {Visit} visit
 * @param {string} id
 */
export function filesTab(visit, id) {
  const { signal } = visit
  const parts = (visit.query.path ?? '/').split('/').filter(Boolean)
  const path = '/' + parts.join('/')
  /** @param {string[]} to */
  const href = (to) => varied(visit, { path: '/' + to.join('/'), page: undefined })

  async function load() {
    const sandbox = await readSandbox(signal, id)
    if (sandbox?.state !== 'running') return () => notRunning(sandbox, 'files')
    const entry = await stat(sandbox, path, signal)
    if (isDirectory(entry)) {
      const entries = await listDirectory(sandbox, path, signal)
      return () => drawDirectory(visit, entries, (name) => href([...parts, name]))
    }
    if (entry.type !== 'FILE_TYPE_FILE') return () => empty('This is not a regular file', 'It is a device, a pipe, a socket or a link to nothing.')
    const { blob, cut } = await readFile(sandbox, path, maxShownBytes, signal)
    const text = await blob.text()
    return () => drawFile(entry, text, cut, () => save(sandbox, path, entry, signal))
  }

  const crumbs = h('nav', { class: 'crumbs', 'aria-label': 'Path' },
    h('a', { href: href([]), 'aria-label': 'The root directory' }, '/'),
    parts.map((part, i) => [i > 0 && muted('/'), h('a', { href: href(parts.slice(0, i + 1)) }, h('bdi', {}, part))]))
  return h('section', { class: 'card' }, h('header', {}, crumbs), live(signal, 0, load, (draw) => draw()))
}

/**
 * @param {Visit} visit
 * @param {Entry[]} entries
 * @param {(name: string) => string} href
 */
function drawDirectory(visit, entries, href) {
  if (entries.length === 0) return empty('This directory is empty', '')
  const from = Number(visit.query.page) || 0
  const sorted = entries.toSorted((a, b) => Number(isDirectory(b)) - Number(isDirectory(a)))
  return [
    table(sorted.slice(from, from + pageSize), (entry) => entry.name, [
      ['Name', (entry) => h('span', { class: 'file' },
        icon(isDirectory(entry) ? 'folder' : 'file'), h('a', { href: href(entry.name) }, h('bdi', {}, entry.name)), entry.symlinkTarget && muted(`→ ${entry.symlinkTarget}`)), 'wide'],
      ['Size', (entry) => !isDirectory(entry) && muted(bytes(Number(entry.size ?? 0))), 'number'],
      ['Owner', (entry) => muted(entry.owner)],
      ['Mode', (entry) => muted(code(entry.permissions))],
      ['Modified', (entry) => muted(dateTime(entry.modifiedTime)), 'number'],
    ]),
    pager(visit, count(entries.length, 'entry', 'entries'), entries.length > from + pageSize ? String(from + pageSize) : undefined),
  ]
}

/**
 * @param {Entry} entry
 * @param {string} text
 * @param {boolean} cut
 * @param {() => unknown} onclick
 */
function drawFile(entry, text, cut, onclick) {
  const binary = text.includes('\0')
  return [
    binary ? empty('This is not a text file', 'Download it to see it.') : text ? h('pre', { class: 'text', tabindex: 0 }, text) : empty('This file is empty', ''),
    h('footer', { class: 'pager' },
      muted(bytes(Number(entry.size ?? 0)) + (cut && !binary ? `, of which the first ${bytes(maxShownBytes)} are shown` : '')),
      h('button', { onclick }, 'Download')),
  ]
}

/**
 * @param {Sandbox} sandbox
 * @param {string} path
 * @param {Entry} entry
 * @param {AbortSignal} signal
 */
async function save(sandbox, path, entry, signal) {
  try {
    const file = Number(entry.size) > maxDownloadBytes ? undefined : await readFile(sandbox, path, maxDownloadBytes, signal)
    if (!file || file.cut) throw new Error(`The console downloads at most ${bytes(maxDownloadBytes)}. Use warren cp for this file.`)
    download(path.slice(path.lastIndexOf('/') + 1), file.blob)
  } catch (error) {
    toast(signal.aborted ? 'The download stopped, because you left its page.' : message(error))
  }
}
