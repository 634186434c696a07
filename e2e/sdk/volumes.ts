// Uses a persistent volume through E2B's JavaScript SDK, and through a sandbox's mount.

import assert from 'node:assert/strict'

import { Sandbox, Volume, VolumeError } from 'e2b'

const name = ` it's "100%" $(ü+日本) `

const volume = await Volume.create('From-JavaScript')
try {
  const written = await volume.writeFile(`/${name}`, new Blob(['from the API']).stream(), { mode: 0o600 })
  assert.deepEqual([written.name, written.size, written.mode], [name, 12, 0o600])
  await assert.rejects(volume.writeFile(`/${name}`, 'again'), VolumeError)

  const sandbox = await Sandbox.create({ volumeMounts: { '/data': volume.name } })
  try {
    assert.equal(await sandbox.files.read(`/data/${name}`), 'from the API')
    await volume.writeFile('/tool', '#!/bin/sh\necho ran > /data/out', { mode: 0o755 })
    await sandbox.commands.run('/data/tool')
  } finally {
    await sandbox.kill()
  }

  assert.equal(await volume.readFile('/out', { format: 'text' }), 'ran\n')
  assert.equal((await volume.updateMetadata('/out', { uid: 5 })).uid, 5)
  assert.equal((await volume.list('/')).length, 3)
  assert.equal(await volume.exists('/missing'), false)
} finally {
  assert.equal(await Volume.destroy(volume.volumeId), true)
}
console.log('done')
