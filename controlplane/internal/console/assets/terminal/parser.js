// Splits a terminal's output into characters and control sequences, as ECMA-48 defines them.

/**
 * @typedef {object} Receiver
 * @property {(character: string) => void} print
 * @property {(character: string) => void} control
 * @property {(name: string) => void} escape The name is what followed ESC, such as "7" or "(0".
 * @property {(name: string, parameters: string) => void} sequence For ESC [ ? 25 h, they are "?h" and "25".
 */

const ESC = '\x1b'
const maxSequenceLength = 256

export class Parser {
  /** @type {'text' | 'escape' | 'sequence' | 'string'} */
  #state = 'text'
  #held = ''
  #receiver

  /** @param {Receiver} receiver */
  constructor(receiver) {
    this.#receiver = receiver
  }

  /** A sequence may be split between calls. @param {string} text */
  write(text) {
    for (const c of text) {
      if (c === ESC) this.#enter('escape')
      else if (c === '\x18' || c === '\x1a') this.#enter('text')
      // Strings set titles, links and the clipboard, none of which a guest may do here. ESC \ ends one too.
      else if (this.#state === 'string') this.#state = c === '\x07' ? 'text' : 'string'
      else if (c < ' ') this.#receiver.control(c)
      else if (c >= '\x7f' && c <= '\x9f') continue
      else if (this.#state === 'text') this.#receiver.print(c)
      else if (this.#state === 'escape') this.#inEscape(c)
      else this.#inSequence(c)
    }
  }

  /** @param {'text' | 'escape' | 'sequence' | 'string'} state */
  #enter(state) {
    this.#state = state
    this.#held = ''
  }

  /** @param {string} c */
  #hold(c) {
    if (this.#held.length < maxSequenceLength) this.#held += c
  }

  /** @param {string} c */
  #inEscape(c) {
    const name = this.#held + c
    if (c < '0') this.#hold(c)
    else if (name === '[') this.#enter('sequence')
    else if ([']', 'P', 'X', '^', '_'].includes(name)) this.#enter('string')
    else {
      this.#enter('text')
      this.#receiver.escape(name)
    }
  }

  /** @param {string} c */
  #inSequence(c) {
    if (c < '@') return this.#hold(c)
    const parts = /^([<=>?]?)([\d:;]*)([ -/]*)$/.exec(this.#held)
    this.#enter('text')
    if (parts) this.#receiver.sequence(parts[1] + parts[3] + c, parts[2])
  }
}
