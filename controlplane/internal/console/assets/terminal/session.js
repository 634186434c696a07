// Joins a terminal to a shell in a sandbox.

/** @import { Sandbox } from '../../wire.js' */
/** @import { Terminal } from './view.js' */
import { callAgent, startCommand } from '../lib/agent.js'

const SIGHUP = 1
const maxUnsentCharacters = 1 << 20
const longestStartMS = 30_000
/** Output that never ends must leave the browser time to draw and to take keys. */
const longestTurnMS = 20

/** @param {string} text */
const toBase64 = (text) => btoa(Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join(''))

/** @param {string} text */
const fromBase64 = (text) => Uint8Array.from(atob(text), (c) => c.charCodeAt(0))

/**
 * Runs a login shell until it ends, and returns how it did. If the signal ends first, or the tab is closed, the shell is hung up.
 * @param {Sandbox} sandbox
 * @param {Terminal} terminal
 * @param {AbortSignal} signal
 */
export async function runShell(sandbox, terminal, signal) {
  // The shell goes by a tag, because after a rollback its PID can be another's.
  const process = { tag: 'console-' + crypto.getRandomValues(new Uint32Array(2)).join('-') }
  /**
   * @param {string} method
   * @param {object} fields
   * @param {{signal?: AbortSignal, keepalive?: boolean}} [init]
   */
  const tell = (method, fields, init) => callAgent(sandbox, 'process.Process/' + method, { process, ...fields }, init)
  const broken = new AbortController()
  const over = AbortSignal.any([signal, broken.signal])

  // Input is sent by one call at a time, so that it arrives in order. What is typed before the shell has started waits.
  let unsent = ''
  let busy = true
  async function flush() {
    try {
      for (busy = true; unsent !== ''; ) {
        const pty = toBase64(unsent)
        unsent = ''
        await tell('SendInput', { input: { pty } }, { signal: over })
      }
      busy = false
    } catch (error) {
      broken.abort(error)
    }
  }
  terminal.onInput = (text) => {
    if (unsent.length + text.length > maxUnsentCharacters) broken.abort(new Error('More than 1 MiB of input was waiting for the shell.'))
    else unsent += text
    if (!busy) void flush()
  }
  // If these two fail, the shell has ended, which its stream reports.
  const resize = () => void tell('Update', { pty: { size: terminal.size } }).catch(() => {})
  const hangUp = () => void tell('SendSignal', { signal: SIGHUP }, { keepalive: true }).catch(() => {})
  addEventListener('pagehide', hangUp, { signal: over })

  // A shell that is still starting cannot be hung up, so its stream stays open until it has started.
  const dropped = new AbortController()
  let started = false
  over.addEventListener('abort', () => setTimeout(() => dropped.abort(), started ? 0 : longestStartMS))

  const shell = { cmd: '/bin/bash', args: ['-i', '-l'], envs: { TERM: 'xterm-256color' } }
  const decoder = new TextDecoder()
  let turnBegan = performance.now()
  try {
    for await (const event of startCommand(sandbox, { process: shell, pty: { size: terminal.size }, ...process }, dropped.signal)) {
      if (event.end) return event.end.status
      if (event.start) {
        started = true
        over.throwIfAborted()
        terminal.onResize = resize
        void flush()
      }
      if (event.data?.pty) terminal.write(decoder.decode(fromBase64(event.data.pty), { stream: true }))
      if (!document.hidden && performance.now() - turnBegan > longestTurnMS) {
        await new Promise((resume) => setTimeout(resume))
        turnBegan = performance.now()
      }
    }
    return 'its stream has ended'
  } catch (error) {
    hangUp()
    throw broken.signal.aborted ? broken.signal.reason : error
  } finally {
    terminal.onInput = terminal.onResize = () => {}
    broken.abort()
    dropped.abort()
  }
}
