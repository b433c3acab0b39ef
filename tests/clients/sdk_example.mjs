// A typical client program for E2B's JavaScript SDK.
import assert from 'node:assert/strict'
import { ALL_TRAFFIC, CommandExitError, Sandbox } from 'e2b'

const sandbox = await Sandbox.create({
  envs: { A: '1' },
  network: { denyOut: [ALL_TRAFFIC], allowOut: ['web.test'] },
})
assert.equal((await sandbox.commands.run('echo $A; curl -s web.test')).stdout, '1\n198.51.100.10')
await assert.rejects(sandbox.commands.run('curl -s other.test'), CommandExitError)

const catCommand = await sandbox.commands.run('cat', { background: true, stdin: true })
await sandbox.commands.sendStdin(catCommand.pid, 'ünï')
await sandbox.commands.closeStdin(catCommand.pid)
assert.equal((await catCommand.wait()).stdout, 'ünï')

const { promise: firstEventName, resolve } = Promise.withResolvers()
const watcher = await sandbox.files.watchDir('/home/user', (event) => resolve(event.name))
await sandbox.files.write([{ path: 'a "b".txt', data: 'one' }, { path: 'dir/c', data: 'two' }])
assert.equal(await firstEventName, 'a "b".txt')
await watcher.stop()
assert.equal(await sandbox.files.read('dir/c'), 'two')
assert.equal(await (await fetch(await sandbox.downloadUrl('dir/c'))).text(), 'two')

let terminalOutput = ''
const onData = (data) => (terminalOutput += Buffer.from(data))
const terminal = await sandbox.pty.create({ cols: 97, rows: 24, onData })
await sandbox.pty.sendInput(terminal.pid, Buffer.from('tput cols; exit\n'))
await terminal.wait()
assert.match(terminalOutput, /97/)

const [child] = await sandbox.fork()
await sandbox.pause()
assert.equal(await sandbox.isRunning(), false)
for (const restored of [child, await Sandbox.connect(sandbox.sandboxId)]) {
  assert.equal(await restored.files.read('a "b".txt'), 'one')
  const sleepCommand = await restored.commands.run('sleep 60', { background: true })
  await restored.kill()
  await assert.rejects(sleepCommand.wait(), /killed or reached its end of life/)
}
