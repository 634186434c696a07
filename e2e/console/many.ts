// Lists and searches among many sandboxes, and reports the time from the change of the address until the answer is on the page.

import { test } from 'node:test'
import { facts, newTab, open, see, signIn } from './browser.ts'

const page = await signIn(await newTab())
const rounds = 5

for (const [name, path, answer] of [
  ['the list', '/sandboxes', '50 sandboxes on this page'],
  ['a search for the oldest', '/sandboxes?q=job%3Doldest', facts.oldest],
  ['a search that finds nothing', '/sandboxes?q=job%3Dnone', 'No sandbox matches'],
  ['the list of records', '/sandboxes?state=all', '50 sandboxes on this page'],
  ['a search of records for the oldest', '/sandboxes?state=all&q=job%3Doldest', facts.oldest],
]) {
  test(`${name} among ${facts.total}`, async (t) => {
    const times: number[] = []
    for (let round = 0; round < rounds; round++) {
      await open(page, '/nowhere')
      times.push(await page.evaluate((to) => new Promise<number>((resolve) => {
        const began = performance.now()
        history.pushState(null, '', to)
        dispatchEvent(new PopStateEvent('popstate'))
        const look = (): unknown => requestAnimationFrame(() => (document.querySelector('[aria-busy]') ? look() : resolve(performance.now() - began)))
        look()
      }), '/console' + path))
      await see(page, answer)
    }
    t.diagnostic(`${times.map(Math.round).sort((a, b) => a - b).join(', ')} ms`)
  })
}
