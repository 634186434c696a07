// A terminal's grid of characters, with its cursor and the lines that have scrolled off.

/** @import { Style } from './style.js' */
import { plain } from './style.js'

/** @typedef {Readonly<{text: string, style: Style}>} Cell The second cell of a wide character has no text. */
/** @typedef {{cells: Cell[], changed: boolean}} Line */

const maxHistory = 2000
const maxCellLength = 16

const combining = /[\p{Mn}\p{Me}\p{Cf}]/u
const wide = /[\u1100-\u115f\u2e80-\u303e\u3041-\ua4cf\uac00-\ud7a3\uf900-\ufaff\ufe30-\ufe6f\uff01-\uff60\uffe0-\uffe6\u{20000}-\u{3fffd}\p{Emoji_Presentation}]/u

/**
 * @param {number} n
 * @param {number} least
 * @param {number} most
 */
const clamp = (n, least, most) => Math.max(least, Math.min(most, n))

export class Screen {
  x = 0
  y = 0
  style = plain
  wraps = true
  inserts = false
  /** @type {Line[]} */
  history = []
  /** @type {Line[] | undefined} The ordinary lines, while a program such as vim has the alternate ones. */
  setAside
  /** It says that the last column has been written, so that the next character begins a line. */
  #atEdge = false

  /**
   * @param {number} columns
   * @param {number} rows
   */
  constructor(columns, rows) {
    this.columns = columns
    this.rows = rows
    /** The first and the last row that scroll. */
    this.top = 0
    this.bottom = rows - 1
    this.lines = this.#blankLines(rows)
  }

  /** @param {number} n */
  #blanks(n) {
    const { background } = this.style
    return /** @type {Cell[]} */ (new Array(n)).fill({ text: ' ', style: background ? { background } : plain })
  }

  /** @param {number} n @returns {Line[]} */
  #blankLines(n) {
    return Array.from({ length: n }, () => ({ cells: this.#blanks(this.columns), changed: true }))
  }

  /** Returns the cells of the cursor's line, for a change. */
  #edit() {
    const line = this.lines[this.y]
    line.changed = true
    return line.cells
  }

  /** @param {string} text One code point. */
  print(text) {
    if (text > '~' && combining.test(text)) return this.#combine(text)
    const width = text > '~' && wide.test(text) ? 2 : 1
    if (this.wraps && (this.#atEdge || this.x + width > this.columns)) {
      this.x = 0
      this.lineFeed()
    }
    this.x = Math.min(this.x, this.columns - width)
    if (this.inserts) this.insertCells(width)
    const cells = this.#edit()
    // To write over half of a wide character removes the other half.
    if (cells[this.x].text === '' && this.x > 0) cells[this.x - 1] = this.#blanks(1)[0]
    if (cells[this.x + width]?.text === '') cells[this.x + width] = this.#blanks(1)[0]
    cells[this.x] = { text, style: this.style }
    if (width === 2) cells[this.x + 1] = { text: '', style: this.style }
    this.#atEdge = this.x + width === this.columns
    this.x = Math.min(this.x + width, this.columns - 1)
  }

  /** @param {string} mark */
  #combine(mark) {
    const cells = this.#edit()
    const at = cells.findLastIndex((cell, x) => cell.text !== '' && (x < this.x || this.#atEdge))
    if (at >= 0 && cells[at].text.length < maxCellLength) cells[at] = { ...cells[at], text: cells[at].text + mark }
  }

  /**
   * @param {number} x
   * @param {number} y
   */
  moveTo(x, y) {
    this.x = clamp(x, 0, this.columns - 1)
    this.y = clamp(y, 0, this.rows - 1)
    this.#atEdge = false
  }

  /** Moves up or down, and stops at the edge of the rows that scroll. @param {number} rows */
  moveRows(rows) {
    this.moveTo(this.x, clamp(this.y + rows, this.y >= this.top ? this.top : 0, this.y <= this.bottom ? this.bottom : this.rows))
  }

  lineFeed() {
    if (this.y === this.bottom) this.scrollUp(1)
    this.moveRows(1)
  }

  reverseLineFeed() {
    if (this.y === this.top) this.insertLines(this.top, 1)
    this.moveRows(-1)
  }

  /** @param {number} n */
  scrollUp(n) {
    const gone = this.deleteLines(this.top, n)
    if (this.top > 0 || this.setAside) return
    this.history.push(...gone)
    if (this.history.length > maxHistory) this.history.splice(0, this.history.length - maxHistory)
  }

  /**
   * @param {number} row
   * @param {number} n
   */
  deleteLines(row, n) {
    if (row < this.top || row > this.bottom) return []
    const gone = this.lines.splice(row, Math.min(n, this.bottom + 1 - row))
    this.lines.splice(this.bottom + 1 - gone.length, 0, ...this.#blankLines(gone.length))
    return gone
  }

  /**
   * @param {number} row
   * @param {number} n
   */
  insertLines(row, n) {
    if (row < this.top || row > this.bottom) return
    const count = Math.min(n, this.bottom + 1 - row)
    this.lines.splice(this.bottom + 1 - count, count)
    this.lines.splice(row, 0, ...this.#blankLines(count))
  }

  /** @param {number} n */
  insertCells(n) {
    const cells = this.#edit()
    cells.splice(this.x, 0, ...this.#blanks(Math.min(n, this.columns)))
    cells.length = this.columns
  }

  /** @param {number} n */
  deleteCells(n) {
    const cells = this.#edit()
    cells.push(...this.#blanks(cells.splice(this.x, n).length))
  }

  /**
   * Erases a part of the cursor's line.
   * @param {number} from
   * @param {number} to The first column that stays.
   */
  eraseCells(from, to) {
    this.#edit().fill(this.#blanks(1)[0], from, to)
    this.#atEdge = false
  }

  /**
   * @param {number} from
   * @param {number} to The first row that stays.
   */
  eraseLines(from, to) {
    this.lines.splice(from, to - from, ...this.#blankLines(to - from))
  }

  /** @param {boolean} on */
  useAlternateLines(on) {
    if (on && !this.setAside) [this.setAside, this.lines] = [this.lines, this.#blankLines(this.rows)]
    else if (!on && this.setAside) [this.lines, this.setAside] = [this.setAside, undefined]
  }

  /**
   * Lines are cut or padded, and not wrapped anew.
   * @param {number} columns
   * @param {number} rows
   */
  resize(columns, rows) {
    const above = Math.max(0, this.y + 1 - rows)
    const gone = this.lines.splice(0, above)
    if (!this.setAside) this.history.push(...gone)
    this.history.push(...(this.setAside?.splice(0, this.setAside.length - rows) ?? []))
    ;[this.columns, this.rows, this.top, this.bottom] = [columns, rows, 0, rows - 1]
    /** @param {Line[]} lines */
    const fit = (lines) =>
      [...lines, ...this.#blankLines(rows)].slice(0, rows).map(({ cells }) => ({ cells: [...cells, ...this.#blanks(columns)].slice(0, columns), changed: true }))
    this.lines = fit(this.lines)
    this.setAside &&= fit(this.setAside)
    this.moveTo(this.x, this.y - above)
  }
}
