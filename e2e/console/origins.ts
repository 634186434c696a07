// Checks that what a sandbox serves cannot reach the console's key, by any of the gateway's three ways to a sandbox.

import assert from 'node:assert/strict'
import { createHash } from 'node:crypto'
import { test } from 'node:test'
import type { Page } from 'playwright-core'
import { facts, newProfile, signIn } from './browser.ts'

const byName = facts.endpoint.replace('127.0.0.1', `8080-${facts.sandbox}.localhost`)

function signedURL(name: string): string {
  const path = `/home/user/site/${name}`
  const signature = 'v1_' + createHash('sha256').update(`${path}:read::${facts.token}`).digest('base64').replace(/=+$/, '')
  return `${facts.endpoint}/files?${new URLSearchParams({ path, signature }).toString()}`
}

// The tab that holds the key goes on to the sandbox's pages, as after a click on a link.
const profile = await newProfile()
const page: Page = await signIn(await profile.newPage())

test('a page under the sandbox’s name has no key, and can neither frame the console nor hold it', async () => {
  await page.goto(`${byName}/reader.html`)
  assert.equal(await page.title(), 'read null')

  const refusal = page.waitForEvent('console', (line) => line.text().includes('frame-ancestors'))
  await page.evaluate((src) => document.body.append(Object.assign(document.createElement('iframe'), { src })), `${facts.endpoint}/console`)
  await refusal

  const opening = profile.waitForEvent('page')
  await page.evaluate((url) => void window.open(url), `${facts.endpoint}/console`)
  const popup = await opening
  await popup.getByText('Warren', { exact: true }).waitFor()
  assert.equal(await popup.evaluate(() => window.opener === null), true)
  await popup.close()
})

test('a page that headers route to has an origin of its own', async () => {
  await page.setExtraHTTPHeaders({ 'E2b-Sandbox-Id': facts.sandbox, 'E2b-Sandbox-Port': '8080' })
  await page.goto('/reader.html')
  assert.equal(await page.title(), 'SecurityError')
  await page.setExtraHTTPHeaders({})
})

test('a signed URL of a page is a download, and one of a script is no service worker', async () => {
  await page.goto('/console')
  await page.getByRole('navigation', { name: 'Sections' }).waitFor()
  const download = page.waitForEvent('download')
  await page.evaluate((url) => location.assign(url), signedURL('reader.html'))
  assert.equal((await download).suggestedFilename(), 'reader.html')

  // The API's own replies have no policy, so here only the gateway stands in the way.
  await page.goto('/health')
  await assert.rejects(page.evaluate((url) => navigator.serviceWorker.register(url), signedURL('worker.js')), /403/)
})
