// Drives the pages that need no guest.

import assert from 'node:assert/strict'
import { test } from 'node:test'
import { act, api, facts, newTab, open, screenshot, see, seeMarkupAsText, settled, signIn } from './browser.ts'

const page = await signIn(await newTab())
const rows = page.locator('tbody tr')

async function search(text: string): Promise<void> {
  await page.getByRole('searchbox').fill(text)
  await page.keyboard.press('Enter')
  await settled(page)
}

test('a shared address leads through the sign-in, and the key lasts only as long as the tabs', async () => {
  const first = await newTab()
  await first.goto('/console/sandboxes?q=task%3D7')
  await first.getByLabel('API key').waitFor()
  await screenshot(first, 'signin')
  await first.getByLabel('API key').fill('e2b_wrong')
  await first.keyboard.press('Enter')
  await see(first, 'The API key is not valid')
  await signIn(first)
  await see(first, '1 sandbox, newest first')
  assert.ok(!JSON.stringify([await first.context().storageState(), first.url()]).includes(facts.key))

  const second = await newTab(first.context())
  await second.goto('/console/hosts')
  await second.getByRole('button', { name: 'Sign out' }).click()
  for (const tab of [first, second]) {
    await tab.getByLabel('API key').waitFor()
    assert.ok(!(await tab.evaluate(() => JSON.stringify(sessionStorage))).includes(facts.key))
  }
  await first.context().close()
})

test('every page shows its subject', async () => {
  for (const [name, path, text] of [
    ['overview', '', 'Starts a second'],
    ['sandboxes', '/sandboxes', 'rollout-7'],
    ['sandboxes-ended', '/sandboxes?state=ended', 'Workload fault'],
    ['sandboxes-empty', '/sandboxes?q=job%3Dnone', 'No sandbox matches'],
    ['sandbox-deleted', `/sandboxes/${facts.deleted}`, 'Sandbox ended'],
    ['sandbox-paused', `/sandboxes/${facts.paused}/files`, 'The sandbox is paused'],
    ['sandbox-unknown', '/sandboxes/nosuch', 'Not found'],
    ['lineage', `/sandboxes/${facts.root}/lineage`, 'best-patch'],
    ['snapshots', '/snapshots', 'tests-installed'],
    ['snapshot', '/snapshots/tests-installed', facts.root],
    ['templates', '/templates', 'swe-env'],
    ['template', '/templates/swe-env', 'This is the end of the log.'],
    ['pools', '/pools', 'hourly'],
    ['usage', '/usage?by=metadata', 'eval-41'],
    ['usage-incomplete', '/usage?since=7d', 'These figures are incomplete'],
    ['hosts', '/hosts', 'rack=r2'],
    ['unknown', '/nowhere', 'The console has no such page'],
  ]) {
    await open(page, path)
    await see(page, text)
    assert.equal(await page.locator('main [role=alert]').count(), 0, name)
    await screenshot(page, name)
  }
  assert.equal((await api<{ state: string }>('GET', `/sandboxes/${facts.paused}`)).state, 'paused')
})

test('the overview is live, and leads from a failure to its sandboxes', async () => {
  await open(page, '')
  const paused = page.getByRole('group', { name: 'Paused' })
  await paused.getByText('1', { exact: true }).waitFor()
  await api('POST', `/sandboxes/${facts.paused}/resume`, {})
  await paused.getByText('0', { exact: true }).waitFor()
  await page.getByRole('link', { name: 'Workload fault' }).click()
  await see(page, facts.odd)
  await open(page, '')
  await page.getByRole('link', { name: 'Out of memory' }).click()
  await see(page, facts.killed)
})

test('a search is in the address, has pages, and refuses what it cannot read', async () => {
  await open(page, '/sandboxes')
  await search('job=eval-41 owner="eval team"')
  assert.equal(await rows.count(), 50)
  await page.getByRole('link', { name: 'Next page' }).click()
  await see(page, '10 sandboxes on this page')
  await page.reload()
  await see(page, '10 sandboxes on this page')

  const address = page.url()
  await search('owner=eval team')
  assert.match(await page.getByRole('searchbox').evaluate((box: HTMLInputElement) => box.validationMessage), /“team” is not KEY=VALUE/)
  assert.equal(page.url(), address)
  await search(facts.deleted)
  await page.getByRole('heading', { name: facts.deleted }).waitFor()
})

test('markup in metadata, reasons, build logs and addresses stays text', async () => {
  await open(page, '/sandboxes?state=ended')
  await seeMarkupAsText(page)
  await page.getByRole('link', { name: `job=${facts.markup}` }).click()
  await see(page, '1 sandbox, newest first')
  await open(page, `/sandboxes/${facts.odd}`)
  for (const part of ['.notice', '.facts', '.timeline']) await seeMarkupAsText(page, part)
  await screenshot(page, 'sandbox-failed')
  await open(page, '/templates/broken')
  await seeMarkupAsText(page, '[role=log]')
  await screenshot(page, 'template-failed')
  for (const path of ['/usage?by=metadata', `/sandboxes/${facts.odd}/lineage`, `/sandboxes?template=${encodeURIComponent(facts.markup)}`]) {
    await open(page, path)
    await seeMarkupAsText(page)
  }
})

test('the keyboard reaches a sandbox, and walks its lineage', async () => {
  const press = async (...keys: string[]): Promise<void> => {
    for (const key of keys) await page.keyboard.press(key)
    await settled(page)
  }
  const focused = (text: string): Promise<void> => page.locator(':focus').filter({ hasText: text }).waitFor()
  await open(page, '')
  await press('g', 'p')
  await see(page, 'Snapshot policies')
  await press('/')
  await page.keyboard.type('task=7')
  await press('Enter')
  await press('Escape', 'j', 'Enter')
  await see(page, 'Timeline')
  await press('?')
  await screenshot(page, 'shortcuts')
  await press('Escape')

  await open(page, `/sandboxes/${facts.fork}/lineage`)
  await see(page, 'best-patch')
  await page.getByRole('treeitem', { selected: true }).focus()
  await press('ArrowLeft')
  await page.getByText('best-patch').waitFor({ state: 'detached' })
  await focused(facts.fork)
  await press('ArrowLeft', 'ArrowDown')
  await focused('tests-installed')
  await press('ArrowRight')
  await see(page, 'attempt')
  await press('Enter')
  await page.getByRole('heading', { name: 'tests-installed' }).waitFor()
})

test('a page says when Warren does not answer, and recovers', async () => {
  await open(page, '/hosts')
  await page.route('**/warren/v1/**', (route) => route.abort())
  await see(page, 'This is no longer up to date')
  assert.equal(await rows.count(), 3)
  await open(page, '/usage')
  await see(page, 'Warren does not answer')
  await screenshot(page, 'error')
  await page.unroute('**/warren/v1/**')
  await page.getByRole('button', { name: 'Try again' }).click()
  await see(page, 'Sandbox-hours')
})

test('a change that fails says why, and a host is drained', async () => {
  await open(page, `/sandboxes/${facts.root}`)
  await page.getByRole('button', { name: 'Snapshot' }).click()
  await page.getByRole('textbox').fill('Not A Name')
  await page.keyboard.press('Enter')
  await page.getByRole('dialog').getByRole('alert').getByText(/name/i).waitFor()
  await screenshot(page, 'dialog')

  await open(page, '/hosts?q=rack%3Dr1')
  await act(page, 'Drain')
  await see(page, 'Drained')
  const { items } = await api<{ items: { labels: { rack: string }; drain?: object }[] }>('GET', '/hosts')
  assert.deepEqual(items.filter((host) => host.drain).map((host) => host.labels.rack), ['r1'])
  await act(page, 'Uncordon')
  await rows.getByText('Ready').waitFor()
})

test('a user of another team sees only that team, until the key is revoked', async () => {
  await api('POST', '/teams', { name: 'other' })
  const key = await api<{ id: string; secret: string }>('POST', '/keys', { team: 'other', role: 'user' })
  const tab = await signIn(await newTab(), key.secret)
  await see(tab, 'No sandbox has started')
  assert.equal(await tab.getByRole('link', { name: 'Hosts' }).count(), 0)
  await screenshot(tab, 'overview-empty')
  for (const [path, text] of [['/sandboxes', 'No sandbox is running'], [`/sandboxes/${facts.root}`, 'Not found'], ['/hosts', 'Your key may not see this']]) {
    await open(tab, path)
    await see(tab, text)
  }
  await api('DELETE', `/keys/${key.id}`)
  await see(tab, 'The API key is not valid')
  await tab.getByLabel('API key').waitFor()
})
