// Sends the options of E2B's JavaScript SDK, some of which its declared request types omit.
import assert from 'node:assert/strict'
import { ALL_TRAFFIC, Sandbox, Template } from 'e2b'

const template = Template({ fileContextPath: process.argv[2] })
  .fromTemplate('base')
  .copy('resolved', '/app/', { resolveSymlinks: true, gzip: false, forceUpload: true })
  .copyItems([
    { src: 'link', dest: '/app/', resolveSymlinks: false, gzip: true },
    { src: 'target', dest: '/app/', user: 'root', mode: 0o644 },
  ])
const resources = { cpuCount: 1, memoryMB: 512 }
const resourceLimits = { maxCpuCount: 1, maxMemoryMB: 512, minFreeDiskMb: 1 }
await Template.build(template, 'copied', { tags: ['first', 'second'], ...resources, ...resourceLimits })
await Template.assignTags('copied:first', 'stable')
await Template.removeTags('copied', 'second')

const egress = { allowOut: ['192.0.2.1'], denyOut: [ALL_TRAFFIC], dnsServers: ['192.0.2.1'] }
const ingress = {
  allowPublicTraffic: false,
  exposeLocalhostPorts: true,
  maskRequestHost: 'localhost:${PORT}',
  httpsPorts: [8443],
}
const sandbox = await Sandbox.create('copied:stable', {
  ...resources,
  timeoutMs: 60_000,
  metadata: { a: 'b' },
  envs: { A: 'b' },
  allowInternetAccess: true,
  network: { ...egress, ...ingress },
  lifecycle: {
    onTimeout: { action: 'pause', mode: 'full' },
    autoResume: true,
    pausedRetentionMs: 3_600_000,
  },
  idempotencyKey: 'javascript',
})
assert.partialDeepStrictEqual(await sandbox.getInfo(), {
  ...resources,
  metadata: { a: 'b' },
  network: { ...egress, ...ingress },
  lifecycle: { onTimeout: 'pause', autoResume: true },
})
await sandbox.updateNetwork({ ...egress, allowInternetAccess: false })
await sandbox.setTimeout(90_000)
await sandbox.setPausedRetention(7_200_000)
await sandbox.kill()

for (const [name, options] of Object.entries({
  rules: { network: { rules: { 'a.test': [{ transform: { headers: { A: 'b' } } }] } } },
  egressProxy: { network: { egressProxy: { address: 'proxy.test:1080', tls: true } } },
  iam: { iam: { tokens: { a: { audience: 'a', tokenType: 'JWT-SVID' } } } },
  volumeMounts: { volumeMounts: { '/data': 'volume' } },
})) {
  await assert.rejects(Sandbox.create(options), new RegExp(`${name} is not supported`))
}
