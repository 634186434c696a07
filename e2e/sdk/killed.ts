// Waits for a command in the sandbox that it is given, and prints how E2B's JavaScript SDK reports its VM's death.

import { Sandbox, SandboxError } from 'e2b'

const sandbox = await Sandbox.connect(process.argv[2])
const command = await sandbox.commands.run('exec sleep 3600', { background: true, timeoutMs: 0 })
console.log('started')
try {
  await command.wait()
} catch (error) {
  if (!(error instanceof SandboxError)) throw error
  console.log(`${error.name}: ${error.message}`)
}
