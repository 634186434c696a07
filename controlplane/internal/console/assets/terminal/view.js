// Draws a terminal as lines of text, which the browser can select and copy, and takes its keys.

/** @import { Line } from './screen.js' */
import { arrange, h } from '../lib/dom.js'
import { Emulator } from './emulator.js'
import { encodeKey, encodePaste } from './keyboard.js'
import { css } from './style.js'

export class Terminal {
  /** @type {(text: string) => void} */
  onInput = () => {}
  onResize = () => {}

  #emulator = new Emulator(80, 24, (text) => this.onInput(text))
  #rows = h('div', { class: 'rows' })
  /** It measures ten characters. */
  #ruler = h('span', { class: 'ruler', 'aria-hidden': 'true' }, '0123456789')
  /** It is invisible, and receives typing, pastes and what an input method composes. */
  #input = h('textarea', { 'aria-label': 'Terminal', autocapitalize: 'off', autocomplete: 'off', spellcheck: 'false' })
  element = h('div', { class: 'terminal' }, this.#ruler, this.#rows, this.#input)
  /** @type {WeakMap<Line, HTMLElement>} */
  #drawn = new WeakMap()
  /** @type {Line | undefined} */
  #cursorLine
  #drawing = false

  /** @param {AbortSignal} signal */
  constructor(signal) {
    const input = this.#input
    const sendTyped = () => {
      if (input.value) this.#type(input.value)
      input.value = ''
    }
    input.onkeydown = (event) => {
      const text = event.isComposing ? undefined : encodeKey(event, this.#emulator.applicationKeys)
      if (text === undefined) return
      event.preventDefault()
      this.#type(text)
    }
    input.oninput = (event) => event.isComposing || sendTyped()
    input.addEventListener('compositionend', sendTyped)
    input.onpaste = (event) => {
      event.preventDefault()
      this.#type(encodePaste(event.clipboardData?.getData('text/plain') ?? '', this.#emulator.bracketedPaste))
    }
    // After a drag the focus stays away, so that Ctrl+C copies.
    this.element.onclick = () => getSelection()?.toString() || this.focus()
    const observer = new ResizeObserver(() => this.fit())
    observer.observe(this.#rows)
    signal.addEventListener('abort', () => observer.disconnect())
  }

  get size() {
    return { cols: this.#emulator.screen.columns, rows: this.#emulator.screen.rows }
  }

  focus() {
    this.#input.focus({ preventScroll: true })
  }

  /** Gives the terminal as many columns and rows as its element has room for. */
  fit() {
    const { width, height } = this.#ruler.getBoundingClientRect()
    if (width === 0) return
    const cols = Math.max(20, Math.floor(this.#rows.clientWidth / (width / 10)))
    const rows = Math.max(4, Math.floor(this.#rows.clientHeight / height))
    if (cols === this.size.cols && rows === this.size.rows) return
    this.#emulator.screen.resize(cols, rows)
    this.#drawSoon()
    this.onResize()
  }

  /** @param {string} text */
  write(text) {
    this.#emulator.write(text)
    this.#drawSoon()
  }

  /** @param {string} text */
  #type(text) {
    this.#rows.scrollTop = this.#rows.scrollHeight
    this.onInput(text)
  }

  #drawSoon() {
    if (!this.#drawing) requestAnimationFrame(() => this.#draw())
    this.#drawing = true
  }

  #draw() {
    this.#drawing = false
    const { screen, cursorShown } = this.#emulator
    const rows = this.#rows
    const following = rows.scrollHeight - rows.scrollTop - rows.clientHeight < 8
    if (this.#cursorLine) this.#cursorLine.changed = true
    this.#cursorLine = screen.lines[screen.y]
    this.#cursorLine.changed = true
    arrange(rows, [...(screen.setAside ? [] : screen.history), ...screen.lines].map((line) => {
      const element = this.#drawn.get(line) ?? h('div')
      this.#drawn.set(line, element)
      if (line.changed) element.replaceChildren(...spansOf(line, cursorShown && line === this.#cursorLine ? screen.x : -1))
      line.changed = false
      return element
    }))
    if (following) rows.scrollTop = rows.scrollHeight
  }
}

/**
 * Joins the cells that look alike. One that is not ASCII gets a box of its own, because its font can have other widths.
 * @param {Line} line
 * @param {number} cursor The cursor's column, or -1.
 */
function spansOf({ cells }, cursor) {
  const end = cells.findLastIndex(({ text, style }, x) => text !== ' ' || style.background || style.inverse || x === cursor)
  /** @type {{text: string, style: Line['cells'][0]['style'], kind: string}[]} */
  const runs = []
  cells.slice(0, end + 1).forEach(({ text, style }, x) => {
    const kind = (x === cursor ? 'cursor ' : '') + (cells[x + 1]?.text === '' ? 'wide' : text.length > 1 || text > '~' ? 'narrow' : '')
    const last = runs.at(-1)
    if (last?.style === style && !last.kind && !kind) last.text += text
    else if (text) runs.push({ text, style, kind })
  })
  return runs.map(({ text, style, kind }) => h('span', { class: kind || false, style: css(style) || false }, text))
}
