// Builds a template with E2B's builder. The argument is a context.
import assert from 'node:assert/strict'
import { Sandbox, Template } from 'e2b'

const steps = () =>
  Template({ fileContextPath: process.argv[2] })
    .fromTemplate('base')
    .setUser('builder')
    .copy('src', 'app', { mode: 0o700 })
    .runCmd('echo "built by $(id -un)" > made')
const size = { cpuCount: 1, memoryMB: 256 }

await assert.rejects(
  Template.build(steps().runCmd('echo out of $((6*7)) gizmos; exit 3'), 'from-sdk', size),
  /step 4 .* failed: exit status 3\nout of 42 gizmos/,
)

const log: string[] = []
await Template.build(steps(), 'from-sdk', { ...size, onBuildLogs: (entry) => log.push(entry.message) })
assert.equal(log.filter((line) => line.endsWith('is cached')).length, 3, log.join('\n'))

const sandbox = await Sandbox.create('from-sdk')
try {
  const { stdout } = await sandbox.commands.run('cat made; stat -c "%U %a" app/deep/b.txt; pwd')
  assert.equal(stdout, 'built by builder\nbuilder 700\n/home/builder\n')
} finally {
  await sandbox.kill()
}
console.log('done')
