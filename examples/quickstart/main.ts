// Uses more sandboxes than the pool in main.tf keeps warm, through E2B's own SDK.
//
// It needs only the variables that `warren env` prints. Node 22.19 or later runs it: node main.ts

import { Sandbox } from 'e2b'

const count = 4
const sandboxes: Sandbox[] = []

try {
  for (let i = 0; i < count; i++) {
    const began = performance.now()
    const sandbox = await Sandbox.create('web')
    sandboxes.push(sandbox)
    console.log(`created ${sandbox.sandboxId} in ${(performance.now() - began).toFixed(0)} ms`)
    await sandbox.files.write('/tmp/owner.txt', sandbox.sandboxId)
  }

  // The web server was started once, when the template was built. Each sandbox has its own copy.
  for (const sandbox of sandboxes) {
    const { stdout } = await sandbox.commands.run('curl -fs localhost:8080 localhost:8080/owner.txt')
    console.log(`${sandbox.sandboxId} serves ${stdout.replace('\n', ' ')}`)
    if (stdout !== `hello\n${sandbox.sandboxId}`) {
      throw new Error('that is not what was written there')
    }
  }
} finally {
  await Promise.all(sandboxes.map((sandbox) => sandbox.kill()))
}

console.log(`deleted ${count} sandboxes`)
