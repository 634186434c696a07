// Drives Chromium in a sandbox with Playwright, forks it with a page open, and goes on in both copies.
//
// It needs only the variables that `warren env` prints. Node 22.19 or later runs it: node main.ts

import assert from 'node:assert/strict'
import { writeFile } from 'node:fs/promises'

import { Sandbox } from 'e2b'
import { chromium, type Page } from 'playwright-core'

const port = 9222
const timeoutMs = 3_600_000
const patienceMs = 300_000 // for emulated hosts

const shop = `<!doctype html><meta charset="utf-8"><title>Shop</title>
<input> <button onclick="add()">Add</button> <h1></h1>
<script>
  const cart = [] // lives in the page's memory alone
  function add() {
    cart.push(document.querySelector('input').value)
    document.querySelector('h1').textContent = cart.join(', ')
  }
</script>`

// Hands over the sandbox's one tab, which stays open afterwards.
async function withPage<T>(sandbox: Sandbox, use: (page: Page) => Promise<T>): Promise<T> {
  const gateway = process.env.E2B_SANDBOX_URL ?? `https://${sandbox.getHost(port)}`
  const headers = {
    'E2b-Sandbox-Id': sandbox.sandboxId,
    'E2b-Sandbox-Port': String(port),
    'E2b-Traffic-Access-Token': sandbox.trafficAccessToken ?? '',
  }
  const reply = await fetch(`${gateway}/json/version`, { headers })
  if (!reply.ok) throw new Error(`Chromium's port answered ${reply.status}: ${await reply.text()}`)
  const { webSocketDebuggerUrl } = (await reply.json()) as { webSocketDebuggerUrl: string }
  const endpoint = gateway.replace(/^http/, 'ws') + new URL(webSocketDebuggerUrl).pathname
  const browser = await chromium.connectOverCDP(endpoint, { headers, timeout: patienceMs })
  try {
    const page = browser.contexts()[0].pages()[0]
    page.setDefaultTimeout(patienceMs)
    return await use(page)
  } finally {
    await browser.close() // only disconnects
  }
}

async function add(page: Page, item: string): Promise<string> {
  await page.fill('input', item)
  await page.click('button')
  return page.innerText('h1')
}

// Whoever reaches the port controls the browser, so it needs a token. Chromium answers only to "localhost".
const parent = await Sandbox.create('chromium', {
  timeoutMs,
  network: { allowPublicTraffic: false, maskRequestHost: 'localhost:${PORT}' },
})
const sandboxes = [parent]
try {
  await parent.files.write('/home/user/shop.html', shop)
  await withPage(parent, async (page) => {
    await page.goto('file:///home/user/shop.html')
    assert.equal(await add(page, 'bread'), 'bread')
  })

  const [child] = await parent.fork({ timeoutMs })
  if (child instanceof Error) throw child
  sandboxes.push(child)

  await withPage(child, async (page) => {
    const cart = await add(page, 'cheese')
    console.log(`the fork's cart: ${cart}`)
    assert.equal(cart, 'bread, cheese')
    await writeFile('cart.png', await page.screenshot())
  })
  const cart = await withPage(parent, (page) => add(page, 'jam'))
  console.log(`the parent's cart: ${cart}`)
  assert.equal(cart, 'bread, jam')
} finally {
  await Promise.all(sandboxes.map((sandbox) => sandbox.kill()))
}
