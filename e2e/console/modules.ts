// Tests the console's modules that need no browser.

import assert from 'node:assert/strict'
import { test } from 'node:test'
import { metadataFilter, searchFor } from '../../controlplane/internal/console/assets/lib/search.js'
import { Emulator } from '../../controlplane/internal/console/assets/terminal/emulator.js'
import { encodeKey, encodePaste } from '../../controlplane/internal/console/assets/terminal/keyboard.js'
import { css } from '../../controlplane/internal/console/assets/terminal/style.js'

/** In the text, ^ stands for ESC. Each character is written by itself, as a stream may deliver it. */
function run(text: string, answers: string[] = []): Emulator {
  const emulator = new Emulator(6, 3, (answer) => answers.push(answer))
  for (const c of text.replaceAll('^', '\x1b')) emulator.write(c)
  return emulator
}

const shown = (lines: Emulator['screen']['lines']): string => lines.map(({ cells }) => cells.map((cell) => cell.text).join('').trimEnd()).join('|')

test('control sequences leave the screen as an xterm does', () => {
  for (const [text, want] of [
    ['abcdefgh', 'abcdef|gh|'],
    ['abcdef\r\ng', 'abcdef|g|'],
    ['^[?7labcdefgh', 'abcdeh||'],
    ['a\r\nb\r\nc\r\nd', 'b|c|d'],
    ['abcd^[2D^[K', 'ab||'],
    ['abcd\r^[2P', 'cd||'],
    ['abcdef\r^[2@', '  abcd||'],
    ['abc\r^[4hX^[4lY', 'XYbc||'],
    ['a\r\nb\r\nc^[2;1H^[L', 'a||b'],
    ['a\r\nb\r\nc^[1;2r^[2;1H\nd', 'b|d|c'],
    ['a\r\nb^[H^Mc', 'c|a|b'],
    ['ab^[?1049h^[Hvim^[?1049lc', 'abc||'],
    ['a\r\nbb\r\nc^[2;2H^[J', 'a|b|'],
    ['-^[3b^(0q^(Bq', '----─q||'],
    ['abcde日e\u0301', 'abcde|日e\u0301|'],
    ['日本\rx', 'x 本||'],
    ['^]0;title\x07a^P+q544e^\\b^[>4;2mc', 'abc||'],
    ['^[99999999999;99999999999Hx', '||     x'],
  ]) {
    assert.equal(shown(run(text).screen.lines), want, JSON.stringify(text))
  }
})

test('history is bounded, and a resize keeps the cursor’s line', () => {
  assert.equal(run('\n'.repeat(3000)).screen.history.length, 2000)
  const { screen } = run('a\r\nb\r\ncdef')
  screen.resize(3, 2)
  assert.deepEqual([shown(screen.history), shown(screen.lines), screen.x, screen.y], ['a', 'b|cde', 2, 1])
})

test('colours are read in all their forms, and questions are answered', () => {
  const answers: string[] = []
  const { cells } = run('^[1;31ma^[0;38;5;196mb^[38:2::1:2:3;4mc^[;48;2;4;5;6md^[m^[6n^]52;c;?\x07', answers).screen.lines[0]
  assert.deepEqual(cells.slice(0, 5).map((cell) => css(cell.style)), [
    'color: var(--ansi-1); font-weight: 700', 'color: rgb(255 0 0)', 'color: rgb(1 2 3); text-decoration: underline', 'background: rgb(4 5 6)', '',
  ])
  assert.deepEqual(answers, ['\x1b[1;5R'])
})

test('no output breaks the grid', () => {
  const parts = ['^[', '^', '?', ';', '0', '1', '2', '7', '47', '1049', '日', '\u0301', '\n', '\b', '\t', ...'@ABCDEFGHJKLMPSTXZbcdhlmrsu78']
  let seed = 1
  const random = (n: number): number => (seed = (seed * 48271) % 2147483647) % n
  const emulator = run('')
  for (let i = 0; i < 5000; i++) {
    emulator.write(['\x1b[', parts[random(parts.length)], parts[random(parts.length)], parts[random(parts.length)]].slice(random(2)).join('').replaceAll('^', '\x1b'))
    if (random(100) === 0) emulator.screen.resize(2 + random(8), 2 + random(8))
    const { lines, rows, columns, x, y } = emulator.screen
    assert.ok(lines.length === rows && lines.every(({ cells }) => cells.length === columns) && x < columns && y < rows, `step ${i}`)
  }
})

test('keys and pastes are encoded', () => {
  const none = { shiftKey: false, altKey: false, ctrlKey: false, metaKey: false }
  assert.deepEqual(
    [{ key: 'c', ctrlKey: true }, { key: 'ArrowUp' }, { key: 'ArrowLeft', ctrlKey: true }, { key: 'Delete' }, { key: 'b', altKey: true }, { key: 'a' }, { key: 'Tab', shiftKey: true }]
      .map((event) => encodeKey({ ...none, ...event }, true)),
    ['\x03', '\x1bOA', '\x1b[1;5D', '\x1b[3~', '\x1bb', undefined, undefined])
  assert.equal(encodePaste('a\nb\x1b[201~', true), '\x1b[200~a\rb[201~\x1b[201~')
})

test('a search can name any pair, and nothing in it is dropped', () => {
  for (const [key, value] of [['job', '7'], ['a b', 'c=d&e'], ['"', '\\"\n'], ['k', ''], ['k', '+%20']]) {
    assert.deepEqual([...new URLSearchParams(metadataFilter(`${searchFor(key, value)} x=a=b`))], [[key, value], ['x', 'a=b']])
  }
  for (const text of ['job', 'job=7 owner', 'a="b', 'a="b"c', '=b']) assert.throws(() => metadataFilter(text), /is not KEY=VALUE/)
})
