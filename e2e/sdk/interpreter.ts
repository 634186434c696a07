// Checks the template of examples/code-interpreter against the JavaScript code-interpreter SDK.

import assert from 'node:assert/strict'

import { Sandbox, TimeoutError } from '@e2b/code-interpreter'

const patient = { timeoutMs: 3_600_000, requestTimeoutMs: 3_600_000 }
const sandbox = await Sandbox.create(patient)
try {
  assert.deepEqual((await sandbox.runCode('x = 6; print("é")', patient)).logs.stdout, ['é\n'])
  await assert.rejects(sandbox.runCode('import time; time.sleep(3600)', { ...patient, timeoutMs: 3000 }), TimeoutError)
  await sandbox.pause()
  await sandbox.connect(patient)
  assert.equal((await sandbox.runCode('x * 7', patient)).text, '42')
  assert.equal((await sandbox.runCode('y', patient)).error?.name, 'NameError')
  const plot = await sandbox.runCode('import matplotlib.pyplot as plt; plt.plot([x]); plt.show()', patient)
  assert.equal(Buffer.from(plot.results[0].png ?? '', 'base64').toString('latin1', 1, 4), 'PNG')
  assert.deepEqual(
    (await sandbox.listCodeContexts()).map((context) => context.cwd),
    ['/home/user'],
  )
} finally {
  await sandbox.kill()
}
console.log('done')
