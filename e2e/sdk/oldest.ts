// Checks release 2.45 of E2B's JavaScript SDK, which uses the unversioned routes and checks the key's form.

import assert from 'node:assert/strict'

import { Sandbox } from 'e2b-2.45'

const odd = `a b "50%" 'é' $(true)`
const sandbox = await Sandbox.create({ timeoutMs: 3_600_000, metadata: { [odd]: odd } })
try {
  const found = await Sandbox.list({ query: { metadata: { [odd]: odd } } }).nextItems()
  assert.deepEqual(
    found.map((info) => info.sandboxId),
    [sandbox.sandboxId],
  )
  await sandbox.files.write(odd, 'kept')
  await sandbox.pause()
  const resumed = await Sandbox.connect(sandbox.sandboxId)
  assert.equal((await resumed.commands.run('cat a\\ b*')).stdout, 'kept')
  assert.equal(await (await fetch(await resumed.downloadUrl(odd))).text(), 'kept')
} finally {
  await sandbox.kill()
}
console.log('done')
