// Uses E2B's secrets, and the network options that go with them. It runs nothing in a sandbox.

import assert from 'node:assert/strict'
import { Sandbox, Secret, SecretNotFoundError } from 'e2b'

const made = await Secret.create('Js-Key', 'hush-1', { metadata: { owner: 'ann' } })
assert.deepEqual([made.name, made.version, made.metadata], ['js-key', 1, { owner: 'ann' }])
await assert.rejects(Secret.create('js-key', 'hush'), /exists already/)
assert.equal((await Secret.update(made.secretId, 'hush-2')).version, 2)
assert.deepEqual((await Secret.getInfo('js-key')).metadata, { owner: 'ann' })
await Secret.create('js-other', 'hush')

const names: string[][] = []
for (const pages = Secret.list({ limit: 1 }); pages.hasNext; ) {
  names.push((await pages.nextItems()).map((secret) => secret.name))
}
assert.deepEqual(names, [['js-key'], ['js-other']])

const rule = { transform: { headers: { Authorization: `Bearer ${Secret.fill('js-key')}` } } }
const sandbox = await Sandbox.create({
  network: { rules: { 'api.test': [rule] }, egressProxy: { address: 'proxy.test:1080', username: 'u', password: 'hush', tls: true } },
})
const { network } = await sandbox.getInfo()
assert.deepEqual(network?.rules, { 'api.test': [rule] })
assert.equal(network.egressProxy?.address, 'proxy.test:1080')
assert.doesNotMatch(JSON.stringify(network), /hush/)
await sandbox.updateNetwork({})
assert.equal((await sandbox.getInfo()).network?.egressProxy, undefined)
await sandbox.kill()

assert.deepEqual([await Secret.destroy('js-key'), await Secret.destroy('js-other'), await Secret.destroy('js-key')], [true, true, false])
assert.equal(await Secret.exists('js-key'), false)
await assert.rejects(Secret.getInfo('js-key'), SecretNotFoundError)
console.log('done')
