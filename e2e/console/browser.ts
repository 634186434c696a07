// Starts Chromium for a file of tests. Its pages fail a test if they throw, break the security policy or call another server.

import assert from 'node:assert/strict'
import { after, afterEach } from 'node:test'
import { chromium, type BrowserContext, type Page } from 'playwright-core'

/** What the Go test has set up. */
export const facts = JSON.parse(process.env.WARREN_TEST_FACTS ?? '') as Record<string, string>

// Playwright's own flags turn off updates, metrics and other background requests. These leave only loopback's names.
const args = ['--host-resolver-rules=MAP *.localhost 127.0.0.1, EXCLUDE 127.0.0.1, MAP * ~NOTFOUND', '--no-pings', '--disable-domain-reliability', '--disable-gpu']
const browser = await chromium.launch({ executablePath: facts.chromium, args })
const complaints: string[] = []

after(() => browser.close())
afterEach(() => assert.deepEqual(complaints.splice(0), []))

/** A browser's profile that nothing watches, for pages that are not the console's. */
export async function newProfile(): Promise<BrowserContext> {
  const context = await browser.newContext({ viewport: { width: 1360, height: 980 }, locale: 'en-US', baseURL: facts.endpoint })
  context.setDefaultTimeout(120_000)
  return context
}

export async function newTab(context?: BrowserContext): Promise<Page> {
  const page = await (context ?? (await newProfile())).newPage()
  page.on('pageerror', (error) => complaints.push(`${page.url()}: ${error.stack}`))
  page.on('dialog', (dialog) => complaints.push(`${page.url()} opened a dialog`) && void dialog.dismiss())
  page.on('console', (line) => /Content Security Policy|Trusted/.test(line.text()) && complaints.push(line.text()))
  page.on('request', (request) => {
    const headers = request.headers()
    if (new URL(request.url()).origin !== facts.endpoint) complaints.push(`a request went to ${request.url()}`)
    if (headers['e2b-sandbox-id'] && headers['x-api-key']) complaints.push(`the key went with ${request.url()}`)
  })
  return page
}

export async function signIn(page: Page, key = facts.key): Promise<Page> {
  if (page.url() === 'about:blank') await page.goto('/console')
  await page.getByLabel('API key').fill(key)
  await page.keyboard.press('Enter')
  await page.getByRole('navigation', { name: 'Sections' }).waitFor()
  return page
}

/** Goes to an address without loading the console anew, and waits until every part of the page has loaded. */
export async function open(page: Page, path: string): Promise<void> {
  await page.evaluate((to) => {
    history.pushState(null, '', to)
    dispatchEvent(new PopStateEvent('popstate'))
  }, '/console' + path)
  await settled(page)
}

export const settled = (page: Page): Promise<void> => page.locator('[aria-busy]').first().waitFor({ state: 'detached' })

export const see = (page: Page, text: string | RegExp): Promise<void> => page.getByText(text).filter({ visible: true }).first().waitFor()

/** Checks that the page shows the markup as text, and has made no element of it. */
export async function seeMarkupAsText(page: Page, within = 'main'): Promise<void> {
  await page.locator(within).getByText(facts.markup).first().waitFor()
  assert.equal(await page.locator('.injected').count(), 0)
}

/** Presses an action's button, and then the one in its dialog. */
export async function act(page: Page, action: string, confirmation = action): Promise<void> {
  await page.getByRole('button', { name: action, exact: true }).first().click()
  await page.getByRole('dialog').getByRole('button', { name: confirmation, exact: true }).click()
  await page.getByRole('dialog').waitFor({ state: 'detached' })
}

export async function api<T>(method: string, path: string, body?: object): Promise<T> {
  const reply = await fetch(`${facts.endpoint}/warren/v1${path}`, { method, headers: { 'X-API-Key': facts.key }, body: JSON.stringify(body) })
  const text = await reply.text()
  assert.ok(reply.ok, `${method} ${path}: ${text}`)
  return JSON.parse(text || '{}') as T
}

/** Saves the page in light and in dark, if WARREN_TEST_SCREENSHOTS names a directory. */
export async function screenshot(page: Page, name: string): Promise<void> {
  const directory = process.env.WARREN_TEST_SCREENSHOTS
  if (!directory) return
  for (const colorScheme of ['dark', 'light'] as const) {
    await page.emulateMedia({ colorScheme })
    await page.screenshot({ path: `${directory}/${name}-${colorScheme}.png` })
  }
}
