// Calls Warren's public API with the key that signed in.

/** @import { Query } from './router.js' */
/** @import { Key, Page } from '../../wire.js' */
import { joinPath } from './router.js'
import { apiKey, endSession } from './session.js'

export class ApiError extends Error {
  /**
   * @param {number} status It is 0 if no reply came.
   * @param {string} message
   */
  constructor(status, message) {
    super(message)
    this.status = status
  }
}

/**
 * Fetches, and throws an ApiError unless the reply is a success. It follows no redirect, which would take the
 * request's credentials along.
 * @param {string} path
 * @param {RequestInit} init
 */
export async function send(path, init) {
  const reply = await fetch(path, { ...init, cache: 'no-store', redirect: 'error' }).catch((/** @type {unknown} */ error) => {
    throw init.signal?.aborted ? error : new ApiError(0, 'Warren does not answer. Check your connection.')
  })
  if (reply.ok) return reply
  const body = await readJSON(reply, 1 << 20).catch(() => undefined)
  const text = body instanceof Object && 'message' in body && typeof body.message === 'string' ? body.message : ''
  throw new ApiError(reply.status, text || `The reply has status ${reply.status}.`)
}

/**
 * Reads a body up to a limit, and says whether there was more.
 * @param {Response} reply
 * @param {number} maxBytes
 */
export async function readUpTo(reply, maxBytes) {
  const parts = []
  const reader = reply.body?.getReader()
  for (let size = 0; reader; ) {
    const { done, value } = await reader.read()
    if (done) break
    parts.push(value)
    if ((size += value.length) > maxBytes) {
      await reader.cancel()
      return { blob: new Blob(parts).slice(0, maxBytes), cut: true }
    }
  }
  return { blob: new Blob(parts), cut: false }
}

/**
 * @param {Response} reply
 * @param {number} maxBytes
 * @returns {Promise<unknown>}
 */
export async function readJSON(reply, maxBytes) {
  const { blob, cut } = await readUpTo(reply, maxBytes)
  if (cut) throw new Error(`The reply is larger than ${maxBytes >> 20} MiB.`)
  /** @type {unknown} */
  const parsed = JSON.parse(await blob.text())
  return parsed
}

/**
 * Calls a route by its whole path.
 * @param {string} method
 * @param {string} path
 * @param {{body?: object, signal?: AbortSignal}} options
 * @returns {Promise<unknown>}
 */
export async function call(method, path, { body, signal } = {}) {
  try {
    const headers = { 'X-API-Key': apiKey(), 'Content-Type': 'application/json' }
    const reply = await send(path, { method, headers, signal, body: body && JSON.stringify(body) })
    return reply.status === 204 ? undefined : /** @type {unknown} */ (await reply.json())
  } catch (error) {
    if (error instanceof ApiError && error.status === 401) endSession(error.message)
    throw error
  }
}

/**
 * @param {string[]} parts
 * @param {Query} [query]
 */
export const route = (parts, query) => '/warren/v1' + joinPath(parts, query)

/**
 * @template T
 * @param {AbortSignal | undefined} signal
 * @param {string[]} parts
 * @param {Query} [query]
 */
export const get = (signal, parts, query) => /** @type {Promise<T>} */ (call('GET', route(parts, query), { signal }))

/**
 * @template T
 * @param {string[]} parts
 * @param {object} body
 */
export const post = (parts, body = {}) => /** @type {Promise<T>} */ (call('POST', route(parts), { body }))

/** @param {string[]} parts */
export const remove = (parts) => call('DELETE', route(parts))

/**
 * Returns the first page that has items, or the last. The server can end a page early in a long search.
 * @template T
 * @param {AbortSignal | undefined} signal
 * @param {string[]} parts
 * @param {Query} query
 * @returns {Promise<Page<T>>}
 */
export async function list(signal, parts, query = {}) {
  /** @type {Page<T>} */
  const page = await get(signal, parts, query)
  return page.items.length === 0 && page.next_token ? list(signal, parts, { ...query, next_token: page.next_token }) : page
}

/**
 * Returns the record of a key, which need not be the one that signed in.
 * @param {string} key
 */
export async function identify(key) {
  if (!/^[!-~]+$/.test(key)) throw new ApiError(401, 'This is not an API key. One begins with e2b_.')
  const reply = await send(route(['whoami']), { headers: { 'X-API-Key': key } })
  return /** @type {Key} */ (await readJSON(reply, 1 << 20))
}

/**
 * Gives undefined in place of "not found".
 * @template T
 * @param {Promise<T>} reading
 */
export const optional = (reading) =>
  reading.catch((/** @type {unknown} */ error) => {
    if (error instanceof ApiError && error.status === 404) return undefined
    throw error
  })
