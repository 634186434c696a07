// Checks what E2B's JavaScript SDK throws when a sandbox stops under a command, a terminal and a watch.

import assert from 'node:assert/strict'
import { Sandbox, SandboxNotRunningError } from 'e2b'

async function stopUnderStreams(reason: string, stop: (sandbox: Sandbox) => Promise<unknown>) {
  const sandbox = await Sandbox.create(process.argv[2])
  try {
    let onExit: (error?: Error) => void = () => {}
    const watchEnded = new Promise((resolve) => (onExit = resolve))
    await sandbox.files.watchDir('/tmp', () => {}, { onExit, timeoutMs: 0 })
    const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData: () => {}, timeoutMs: 0 })
    const command = await sandbox.commands.run('exec sleep 3600', { background: true, timeoutMs: 0 })
    const ends = [watchEnded, ...[terminal, command].map((handle) => handle.wait().catch((error: unknown) => error))]
    await stop(sandbox)
    for (const error of await Promise.all(ends)) {
      assert(error instanceof SandboxNotRunningError, String(error))
      assert(error.message.includes(`ended before the stream completed: ${reason}`), error.message)
      assert.match(error.message, /while the request was in flight/)
    }
  } finally {
    await sandbox.kill()
  }
}

await stopUnderStreams('it has ended (deleted)', (sandbox) => sandbox.kill())
await stopUnderStreams('it was paused', (sandbox) => sandbox.pause())
console.log('done')
