// Checks the everyday calls of E2B's JavaScript SDK against a running Warren.

import assert from 'node:assert/strict'
import { randomBytes } from 'node:crypto'

import {
  AuthenticationError,
  FileNotFoundError,
  Sandbox,
  SandboxError,
  type SandboxListOpts,
  SandboxNotFoundError,
  TimeoutError,
} from 'e2b'

const hour = 3_600_000

async function listed(query?: SandboxListOpts['query']): Promise<string[]> {
  const pages = Sandbox.list({ query, limit: 1 })
  const ids: string[] = []
  while (pages.hasNext) {
    ids.push(...(await pages.nextItems()).map((info) => info.sandboxId))
  }
  return ids
}

async function commands(sandbox: Sandbox): Promise<void> {
  const result = await sandbox.commands.run('echo $A $B $E2B_SANDBOX_ID $USER $PWD', { envs: { B: '2' } })
  assert.equal(result.stdout, `1 2 ${sandbox.sandboxId} user /home/user\n`)

  await assert.rejects(sandbox.commands.run('echo oops >&2; exit 3'), { exitCode: 3, stderr: 'oops\n' })

  // The command cannot end until its first line has arrived, so output must be streamed.
  const firstLine = Promise.withResolvers<string>()
  const handle = await sandbox.commands.run('echo ready; read x; echo got $x', {
    background: true,
    stdin: true,
    onStdout: firstLine.resolve,
  })
  assert.equal(await firstLine.promise, 'ready\n')
  await sandbox.commands.sendStdin(handle.pid, 'it\n')
  assert.equal((await handle.wait()).stdout, 'ready\ngot it\n')

  await assert.rejects(sandbox.commands.run('sleep 600', { timeoutMs: 1000 }), TimeoutError)
}

async function files(sandbox: Sandbox): Promise<void> {
  const written = await sandbox.files.write('dir/a b.txt', 'héllo')
  assert.equal(written.path, '/home/user/dir/a b.txt')
  assert.equal(await sandbox.files.read('dir/a b.txt'), 'héllo')
  const data = new Uint8Array(randomBytes(300_000))
  await sandbox.files.write('dir/blob', data.buffer)
  assert.deepEqual(await sandbox.files.read('dir/blob', { format: 'bytes' }), data)
  assert.equal((await sandbox.files.getInfo('dir/blob')).size, data.length)
  const names = (await sandbox.files.list('dir')).map((entry) => entry.name)
  assert.deepEqual(names, ['a b.txt', 'blob'])
  await sandbox.files.remove('dir')
  assert.equal(await sandbox.files.exists('dir/blob'), false)
  await assert.rejects(sandbox.files.read('dir/blob'), FileNotFoundError)
}

async function lifecycle(sandbox: Sandbox): Promise<void> {
  assert.deepEqual(await listed({ metadata: { 'a b': 'c&d' } }), [sandbox.sandboxId])
  assert.deepEqual(await listed({ metadata: { 'a b': 'other' } }), [])
  const before = (await sandbox.getInfo()).endAt
  await sandbox.setTimeout(3 * hour)
  const extended = (await sandbox.getInfo()).endAt
  assert.ok(extended.getTime() - before.getTime() > hour)
  const again = await Sandbox.connect(sandbox.sandboxId, { timeoutMs: 60_000 })
  assert.deepEqual((await again.getInfo()).endAt, extended)
  assert.equal(await again.files.exists('/etc/passwd'), true)
}

async function captures(sandbox: Sandbox): Promise<void> {
  const sleeper = await sandbox.commands.run('exec sleep 3600', { background: true, timeoutMs: 0 })
  await sleeper.disconnect()
  await sandbox.files.write('/dev/shm/note', 'before')

  assert.equal(await sandbox.pause(), true)
  assert.deepEqual(await listed({ state: ['paused'] }), [sandbox.sandboxId])
  assert.equal(await sandbox.isRunning(), false)
  await sandbox.connect({ timeoutMs: hour })

  const snapshot = await sandbox.createSnapshot()
  await sandbox.files.write('/dev/shm/note', 'after')
  const copies: [Sandbox, string][] = [
    [sandbox, 'after'],
    [await Sandbox.create(snapshot.snapshotId, { timeoutMs: hour }), 'before'],
  ]
  for (const child of await sandbox.fork({ count: 2, timeoutMs: hour })) {
    if (child instanceof Error) throw child
    copies.push([child, 'after'])
  }
  assert.deepEqual((await listed()).sort(), copies.map(([copy]) => copy.sandboxId).sort())
  assert.equal(await Sandbox.deleteSnapshot(snapshot.snapshotId), true)

  for (const [copy, note] of copies) {
    const result = await copy.commands.run(`kill -0 ${String(sleeper.pid)} && echo $E2B_SANDBOX_ID $(</dev/shm/note)`)
    assert.equal(result.stdout, `${copy.sandboxId} ${note}\n`)
  }
  for (const [copy] of copies.slice(1)) {
    assert.equal(await copy.kill(), true)
  }
}

await assert.rejects(Sandbox.create({ apiKey: 'e2b_' + '0'.repeat(40) }), AuthenticationError)
await assert.rejects(Sandbox.create('nonesuch'), SandboxError)

const sandbox = await Sandbox.create({ timeoutMs: hour, envs: { A: '1' }, metadata: { 'a b': 'c&d' } })
for (const step of [commands, files, lifecycle, captures]) {
  await step(sandbox)
  console.log(step.name, 'ok')
}

assert.equal(await sandbox.kill(), true)
assert.equal(await sandbox.kill(), false)
assert.equal(await sandbox.isRunning(), false)
await assert.rejects(Sandbox.connect(sandbox.sandboxId), SandboxNotFoundError)
console.log('done')
