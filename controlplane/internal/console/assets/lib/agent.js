// Calls a sandbox's guest agent through the gateway. These calls carry the sandbox's access token, and never the API key
// or a cookie. The guest controls every reply, so each is bounded.

/** @import { Entry, ProcessEvent, Sandbox } from '../../wire.js' */
import { readJSON, readUpTo, send } from './api.js'
import { joinPath } from './router.js'

/** @typedef {Omit<RequestInit, 'headers'> & {headers?: Record<string, string>}} Init */

const maxReplyBytes = 32 << 20
const maxFrameBytes = 1 << 20
const frameHeaderBytes = 5
const lastFrameFlag = 2

/**
 * @param {Sandbox} sandbox
 * @param {string} path
 * @param {Init} init
 */
function request(sandbox, path, init) {
  const address = { 'E2b-Sandbox-Id': sandbox.id, 'E2b-Sandbox-Port': '49983', 'X-Access-Token': sandbox.access_token ?? '' }
  return send(path, { ...init, headers: { ...init.headers, ...address }, credentials: 'omit' })
}

/**
 * @param {Sandbox} sandbox
 * @param {string} method Such as "process.Process/Update".
 * @param {object} body
 * @param {Init} [init]
 */
export async function callAgent(sandbox, method, body, init = {}) {
  const headers = { ...init.headers, 'Content-Type': 'application/json' }
  return readJSON(await request(sandbox, '/' + method, { ...init, method: 'POST', headers, body: JSON.stringify(body) }), maxReplyBytes)
}

// Files are read as root, so that the console can show all of them.
const asRoot = { Authorization: 'Basic ' + btoa('root:') }

/**
 * @param {Sandbox} sandbox
 * @param {string} path
 * @param {AbortSignal} signal
 */
export async function stat(sandbox, path, signal) {
  return /** @type {{entry: Entry}} */ (await callAgent(sandbox, 'filesystem.Filesystem/Stat', { path }, { signal, headers: asRoot })).entry
}

/**
 * @param {Sandbox} sandbox
 * @param {string} path
 * @param {AbortSignal} signal
 */
export async function listDirectory(sandbox, path, signal) {
  const reply = await callAgent(sandbox, 'filesystem.Filesystem/ListDir', { path }, { signal, headers: asRoot })
  return /** @type {{entries?: Entry[]}} */ (reply).entries ?? []
}

/**
 * @param {Sandbox} sandbox
 * @param {string} path
 * @param {number} maxBytes
 * @param {AbortSignal} signal
 */
export async function readFile(sandbox, path, maxBytes, signal) {
  return readUpTo(await request(sandbox, joinPath(['files'], { path, username: 'root' }), { signal }), maxBytes)
}

/**
 * Starts a command, and yields its events until it ends.
 * @param {Sandbox} sandbox
 * @param {object} command
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<ProcessEvent, void, void>}
 */
export async function* startCommand(sandbox, command, signal) {
  const payload = new TextEncoder().encode(JSON.stringify(command))
  const header = new DataView(new ArrayBuffer(frameHeaderBytes))
  header.setUint32(1, payload.length)
  const headers = { 'Content-Type': 'application/connect+json', 'Keepalive-Ping-Interval': '30' }
  const reply = await request(sandbox, '/process.Process/Start', { method: 'POST', headers, body: new Blob([header, payload]), signal })
  for await (const { flags, text } of frames(reply)) {
    /** @type {unknown} */
    const parsed = JSON.parse(text)
    const { event, error } = /** @type {{event?: ProcessEvent, error?: {message: string}}} */ (parsed)
    if (error) throw new Error(error.message)
    if (flags & lastFrameFlag) return
    if (event) yield event
  }
  throw new Error('The connection to the sandbox broke.')
}

/** Splits a stream of the Connect protocol. @param {Response} reply */
async function* frames(reply) {
  const reader = reply.body?.getReader()
  for (let held = new Uint8Array(); reader; ) {
    const { done, value } = await reader.read()
    if (done) return
    const joined = new Uint8Array(held.length + value.length)
    joined.set(held)
    joined.set(value, held.length)
    for (held = joined; held.length >= frameHeaderBytes; ) {
      const end = frameHeaderBytes + new DataView(held.buffer, held.byteOffset).getUint32(1)
      if (end > maxFrameBytes) throw new Error('The sandbox sent a message that is too large.')
      if (end > held.length) break
      yield { flags: held[0], text: new TextDecoder().decode(held.subarray(frameHeaderBytes, end)) }
      held = held.subarray(end)
    }
  }
}
