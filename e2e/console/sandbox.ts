// Drives the pages of a real sandbox, from its first command to its record after a delete.

import assert from 'node:assert/strict'
import { readFile } from 'node:fs/promises'
import { test } from 'node:test'
import { act, api, facts, newTab, open, screenshot, see, seeMarkupAsText, signIn } from './browser.ts'

const page = await signIn(await newTab())
const base = `/sandboxes/${facts.sandbox}`
const terminal = page.locator('.terminal .rows')
const line = (text: RegExp): Promise<void> => terminal.locator('> div').filter({ hasText: text }).first().waitFor()
const type = (text: string): Promise<void> => page.keyboard.insertText(text).then(() => page.keyboard.press('Enter'))

test('the summary has charts, commands and the kill for memory', async () => {
  await open(page, base)
  await page.getByRole('img', { name: /^Memory\. The highest value is [1-9]/ }).waitFor()
  await see(page, 'exit status 3')
  await see(page, 'It ran out of memory')
  await seeMarkupAsText(page, '.timeline')
  await seeMarkupAsText(page, '.facts')
  await screenshot(page, 'sandbox')
})

test('files are shown as text, and downloaded as they are', async () => {
  await open(page, `${base}/files?path=/home/user`)
  await page.getByRole('link', { name: 'site', exact: true }).click()
  await seeMarkupAsText(page, 'table')
  await screenshot(page, 'files')
  await page.getByRole('link', { name: facts.markup }).click()
  await seeMarkupAsText(page, 'pre')
  const download = page.waitForEvent('download')
  await page.getByRole('button', { name: 'Download' }).click()
  assert.equal(await readFile(await (await download).path(), 'utf8'), facts.markup)

  await open(page, `${base}/files?path=/home/user/site/reader.html`)
  await see(page, '<title>not run</title>')
  await screenshot(page, 'file')
  await open(page, `${base}/files?path=/opt/vim/vim.tiny`)
  await see(page, 'This is not a text file')
  await open(page, `${base}/files?path=/nowhere`)
  await see(page, 'Not found')
})

test('the terminal runs a shell, vim and top', async () => {
  await open(page, `${base}/terminal`)
  await line(/\$ +$/)
  await page.keyboard.type('echo $((6*7))x')
  await page.keyboard.press('Backspace')
  await page.keyboard.press('Enter')
  await line(/^42$/)
  await type('cat site/*img*; echo; ls --color /')
  await seeMarkupAsText(page, '.terminal')

  await type('vim -u NONE -N note')
  await line(/^~$/)
  await type('ione')
  await page.keyboard.insertText('twö')
  for (const key of ['Escape', 'ArrowUp', 'd', 'd', 'p']) await page.keyboard.press(key)
  await terminal.locator('> div:nth-child(2)').getByText(/^ne$/).waitFor()
  await screenshot(page, 'terminal-vim')
  await type(':wq')
  await line(/^42$/)
  await line(/\$ +$/)
  await type('paste -sd+ note')
  await line(/^twö\+one$/)
  await screenshot(page, 'terminal')

  await type('top')
  await line(/PID +USER .* COMMAND/)
  await screenshot(page, 'terminal-top')
  await page.keyboard.press('Control+c')
  await line(/\$ +$/)
  await page.setViewportSize({ width: 1360, height: 300 + 17 * 20 })
  await type('until [ "$(tput lines)" = 20 ]; do sleep 0.2; done; echo resized')
  await line(/^resized$/)
  await page.setViewportSize({ width: 1360, height: 980 })

  // Leaving the page ends its shell, also one that is still starting.
  await open(page, base)
  await Promise.all([page.waitForRequest('**/process.Process/Start'), open(page, `${base}/terminal`)])
  await open(page, base)
  await open(page, `${base}/terminal`)
  await line(/\$ +$/)
  await type('while pgrep -x bash | grep -vqx $$; do sleep 0.2; done; exit 7')
  await see(page, 'The shell has ended: exit status 7')
})

test('the changes since a snapshot are listed, and a rollback undoes them', async (t) => {
  await open(page, base)
  await act(page, 'Snapshot', 'Take snapshot')
  await open(page, `${base}/terminal`)
  await line(/\$ +$/)
  await type('rm note site/*img*; echo later >added; exit')
  await see(page, 'The shell has ended')
  const { items } = await api<{ items: { id: string }[] }>('GET', `/snapshots?sandbox_id=${facts.sandbox}`)
  await t.test('the comparison', async () => {
    await open(page, `${base}/changes?snapshot=${items[0].id}&path=/home`)
    await page.getByRole('button', { name: 'Compare' }).click()
    await page.getByRole('row', { name: 'Added /home/user/added' }).or(page.getByRole('alert')).waitFor()
    assert.deepEqual(await page.getByRole('alert').allTextContents(), [])
    await seeMarkupAsText(page, 'table')
    await screenshot(page, 'changes')
  })

  await act(page, 'Roll back')
  await open(page, `${base}/files?path=/home/user/note`)
  await see(page, 'twö')
  await api('DELETE', `/snapshots/${items[0].id}`)
})

test('it is forked, paused, resumed and deleted, and its record stays', async () => {
  await open(page, base)
  await act(page, 'Fork')
  const fork = await page.getByRole('group').getByRole('treeitem').filter({ hasText: 'Running' }).locator('code').innerText()
  await api('DELETE', `/sandboxes/${fork}`)

  await open(page, `${base}/files?path=/home/user`)
  await act(page, 'Pause')
  await see(page, 'Resume it to use its files')
  await act(page, 'Resume')
  await page.getByRole('link', { name: 'site', exact: true }).waitFor()
  await act(page, 'Delete')
  await see(page, 'The sandbox has ended')

  await open(page, '/sandboxes?q=job%3Deval-42&state=ended&cause=oom')
  await page.getByRole('link', { name: facts.sandbox }).click()
  await page.locator('.notice').getByText('tail /dev/zero').waitFor()
  await see(page, 'exit status 3')
  await screenshot(page, 'sandbox-record')
})

test('a build’s log grows while the build runs', async () => {
  await api('POST', '/templates', { name: 'slow', cpu_count: 1, memory_mb: 256, env: { TEXT: facts.markup }, run: ['echo "$TEXT"; sleep 3600'] })
  await open(page, '/templates/slow')
  await seeMarkupAsText(page, '[role=log]')
  await see(page, 'The build is running')
  await screenshot(page, 'template-building')
  await api('DELETE', '/templates/slow')
})
