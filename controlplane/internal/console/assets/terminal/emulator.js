// Carries out the control sequences that shells, editors and top send to an xterm. It has no mouse reports.

import { Parser } from './parser.js'
import { Screen } from './screen.js'
import { plain, restyled } from './style.js'

const tabWidth = 8

// What the characters from "`" to "~" stand for after ESC ( 0.
const lineDrawing = '◆▒␉␌␍␊°±␤␋┘┐┌└┼⎺⎻─⎼⎽├┤┴┬│≤≥π≠£·'

export class Emulator {
  cursorShown = true
  /** These two say what the program wants from the keyboard. */
  applicationKeys = false
  bracketedPaste = false

  #parser = new Parser(this)
  #saved = { x: 0, y: 0, style: plain }
  #drawsLines = false
  #rowsFromTop = false
  #lastPrinted = ' '
  #answer

  /**
   * @param {number} columns
   * @param {number} rows
   * @param {(text: string) => void} answer It gets the replies to a program's questions, which never hold a program's own text.
   */
  constructor(columns, rows, answer) {
    this.screen = new Screen(columns, rows)
    this.#answer = answer
  }

  /** @param {string} text */
  write(text) {
    this.#parser.write(text)
  }

  /** @param {string} c */
  print(c) {
    this.#lastPrinted = (this.#drawsLines && lineDrawing[c.charCodeAt(0) - 0x60]) || c
    this.screen.print(this.#lastPrinted)
  }

  /** @param {string} c */
  control(c) {
    const s = this.screen
    if (c === '\r') s.moveTo(0, s.y)
    else if (c === '\b') s.moveTo(s.x - 1, s.y)
    else if (c === '\t') this.#tab(1)
    else if ('\n\v\f'.includes(c)) s.lineFeed()
  }

  /** @param {string} name */
  escape(name) {
    const s = this.screen
    switch (name) {
      case '7': return this.#saveCursor()
      case '8': return this.#restoreCursor()
      case 'D': return s.lineFeed()
      case 'E': s.moveTo(0, s.y); return s.lineFeed()
      case 'M': return s.reverseLineFeed()
      case 'c': this.screen = new Screen(s.columns, s.rows); return this.#resetModes()
      case '(0': case '(B': this.#drawsLines = name === '(0'
    }
  }

  /**
   * @param {string} name
   * @param {string} parameters
   */
  sequence(name, parameters) {
    const s = this.screen
    const numbers = parameters.split(';').map((text) => Math.min(9999, parseInt(text) || 0))
    const n = numbers[0] || 1
    switch (name) {
      case 'm': s.style = restyled(s.style, parameters); return
      case 'A': return s.moveRows(-n)
      case 'B': case 'e': return s.moveRows(n)
      case 'C': case 'a': return s.moveTo(s.x + n, s.y)
      case 'D': return s.moveTo(s.x - n, s.y)
      case 'E': s.moveRows(n); return s.moveTo(0, s.y)
      case 'F': s.moveRows(-n); return s.moveTo(0, s.y)
      case 'G': case '`': return s.moveTo(n - 1, s.y)
      case 'H': case 'f': return this.#place((numbers[1] || 1) - 1, n - 1)
      case 'd': return this.#place(s.x, n - 1)
      case 'I': return this.#tab(n)
      case 'Z': return s.moveTo((Math.ceil(s.x / tabWidth) - n) * tabWidth, s.y)
      case 'J': case '?J': return this.#eraseScreen(numbers[0])
      case 'K': case '?K': return this.#eraseLine(numbers[0])
      case 'X': return s.eraseCells(s.x, s.x + n)
      case '@': return s.insertCells(n)
      case 'P': return s.deleteCells(n)
      case 'L': s.insertLines(s.y, n); return s.moveTo(0, s.y)
      case 'M': s.deleteLines(s.y, n); return s.moveTo(0, s.y)
      case 'S': return s.scrollUp(n)
      case 'T': return s.insertLines(s.top, n)
      case 'b': return Array.from({ length: Math.min(n, s.columns) }).forEach(() => s.print(this.#lastPrinted))
      case 'r': return this.#setScrollingRows(n - 1, Math.min(numbers[1] || s.rows, s.rows) - 1)
      case 's': return this.#saveCursor()
      case 'u': return this.#restoreCursor()
      case 'h': case 'l': if (numbers.includes(4)) s.inserts = name === 'h'; return
      case '?h': case '?l': return numbers.forEach((mode) => this.#setMode(mode, name === '?h'))
      case '!p': return this.#resetModes()
      case 'c': return this.#answer('\x1b[?1;2c')
      case 'n': return this.#answer(n === 6 ? `\x1b[${s.y + 1};${s.x + 1}R` : '\x1b[0n')
    }
  }

  /** @param {number} stops */
  #tab(stops) {
    this.screen.moveTo((Math.floor(this.screen.x / tabWidth) + stops) * tabWidth, this.screen.y)
  }

  /**
   * @param {number} x
   * @param {number} y
   */
  #place(x, y) {
    this.screen.moveTo(x, this.#rowsFromTop ? Math.min(this.screen.top + y, this.screen.bottom) : y)
  }

  /** @param {number} part 0 is from the cursor on, 1 is up to it, and 2 is all. */
  #eraseLine(part) {
    const s = this.screen
    s.eraseCells(part === 0 ? s.x : 0, part === 1 ? s.x + 1 : s.columns)
  }

  /** @param {number} part As for a line, and 3 is the history. */
  #eraseScreen(part) {
    const s = this.screen
    if (part >= 3) {
      s.history = []
      return
    }
    this.#eraseLine(part)
    if (part !== 0) s.eraseLines(0, s.y)
    if (part !== 1) s.eraseLines(s.y + 1, s.rows)
  }

  /**
   * @param {number} top
   * @param {number} bottom
   */
  #setScrollingRows(top, bottom) {
    if (top >= bottom) return
    Object.assign(this.screen, { top, bottom })
    this.#place(0, 0)
  }

  #saveCursor() {
    const { x, y, style } = this.screen
    this.#saved = { x, y, style }
  }

  #restoreCursor() {
    this.screen.moveTo(this.#saved.x, this.#saved.y)
    this.screen.style = this.#saved.style
  }

  /**
   * @param {number} mode
   * @param {boolean} on
   */
  #setMode(mode, on) {
    switch (mode) {
      case 1: this.applicationKeys = on; return
      case 6: this.#rowsFromTop = on; return this.#place(0, 0)
      case 7: this.screen.wraps = on; return
      case 25: this.cursorShown = on; return
      case 47: case 1047: return this.screen.useAlternateLines(on)
      case 1049: this.screen.useAlternateLines(on); return on ? this.#saveCursor() : this.#restoreCursor()
      case 2004: this.bracketedPaste = on
    }
  }

  #resetModes() {
    Object.assign(this.screen, { style: plain, wraps: true, inserts: false, top: 0, bottom: this.screen.rows - 1 })
    this.applicationKeys = this.#drawsLines = this.#rowsFromTop = false
    this.cursorShown = true
  }
}
