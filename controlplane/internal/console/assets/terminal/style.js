// The colours and attributes of characters.

/**
 * A style is never changed, so cells can share it. A colour is a value for CSS.
 * @typedef {Readonly<{color?: string, background?: string, bold?: boolean, faint?: boolean, italic?: boolean, underline?: boolean,
 *   inverse?: boolean, hidden?: boolean, struck?: boolean}>} Style
 */

/** @type {Style} */
export const plain = {}

/** @type {Record<number, Style | undefined>} */
const attributes = {
  1: { bold: true }, 2: { faint: true }, 3: { italic: true }, 4: { underline: true }, 7: { inverse: true }, 8: { hidden: true }, 9: { struck: true },
  22: { bold: false, faint: false }, 23: { italic: false }, 24: { underline: false }, 27: { inverse: false }, 28: { hidden: false }, 29: { struck: false },
  39: { color: undefined }, 49: { background: undefined },
}

/** @param {number[]} levels */
const rgb = (levels) => `rgb(${[0, 1, 2].map((i) => Math.min(255, levels[i] ?? 0)).join(' ')})`

/** Returns one of xterm's 256 colours. @param {number} n */
function indexed(n) {
  if (n < 16) return `var(--ansi-${n})`
  if (n >= 232) return rgb([0, 0, 0].fill(8 + 10 * (n - 232)))
  return rgb([36, 6, 1].map((place) => Math.floor((n - 16) / place) % 6).map((level) => level && 55 + 40 * level))
}

/**
 * Applies the parameters of ESC [ m.
 * @param {Style} style
 * @param {string} parameters
 */
export function restyled(style, parameters) {
  const groups = parameters.split(';').map((group) => group.split(':').map(Number))
  for (let group; (group = groups.shift()); ) {
    const [n, ...more] = group
    if (n === 0) style = plain
    else if (n === 38 || n === 48 || n === 58) {
      // A colour follows, after colons or after semicolons. That of an underline, 58, is dropped.
      const [mode, ...values] = more.length > 0 ? more : groups.splice(0, groups[0]?.[0] === 5 ? 2 : 4).flat()
      const color = mode === 5 ? indexed(values[0] ?? 0) : rgb(values.slice(-3))
      if (n !== 58) style = { ...style, [n === 38 ? 'color' : 'background']: color }
    } else if (n === 4 && more[0] === 0) style = { ...style, underline: false }
    else if ((n >= 30 && n <= 37) || (n >= 90 && n <= 97)) style = { ...style, color: indexed((n % 10) + (n >= 90 ? 8 : 0)) }
    else if ((n >= 40 && n <= 47) || (n >= 100 && n <= 107)) style = { ...style, background: indexed((n % 10) + (n >= 100 ? 8 : 0)) }
    else style = { ...style, ...attributes[n] }
  }
  return style
}

/** Darkens text on the named colours, which but for the two blacks are all light. @param {Style} style */
const readable = ({ color, background }) =>
  background?.startsWith('var') && background !== indexed(0) && background !== indexed(8) ? `color-mix(in srgb, ${color ?? 'black'} 30%, black)` : color

/** @param {Style} style */
export function css(style) {
  const color = style.inverse ? (style.background ?? 'var(--terminal)') : readable(style)
  const background = style.inverse ? (style.color ?? 'var(--terminal-text)') : style.background
  const lines = [style.underline && 'underline', style.struck && 'line-through'].filter(Boolean).join(' ')
  return [
    color && `color: ${color}`, background && `background: ${background}`, lines && `text-decoration: ${lines}`,
    style.bold && 'font-weight: 700', style.faint && 'opacity: 0.65', style.italic && 'font-style: italic', style.hidden && 'color: transparent',
  ].filter(Boolean).join('; ')
}
