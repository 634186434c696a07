// What an xterm sends for keys and for pasted text.

const ESC = '\x1b'

/** @type {Record<string, string | undefined>} */
const letterKeys = { ArrowUp: 'A', ArrowDown: 'B', ArrowRight: 'C', ArrowLeft: 'D', Home: 'H', End: 'F', F1: 'P', F2: 'Q', F3: 'R', F4: 'S' }
/** @type {Record<string, number | undefined>} */
const numberKeys = { Insert: 2, Delete: 3, PageUp: 5, PageDown: 6, F5: 15, F6: 17, F7: 18, F8: 19, F9: 20, F10: 21, F11: 23, F12: 24 }
/** @type {Record<string, string | undefined>} */
const controlKeys = { Enter: '\r', Tab: '\t', Backspace: '\x7f', Escape: ESC }

/**
 * Returns what to send for a key. It returns undefined for a key that types text, and for those that the browser keeps:
 * Shift+Tab leaves the terminal, and Shift+Insert, Ctrl+Shift and the Command key copy and paste.
 * @param {Pick<KeyboardEvent, 'key' | 'shiftKey' | 'altKey' | 'ctrlKey' | 'metaKey'>} event
 * @param {boolean} applicationKeys
 */
export function encodeKey({ key, shiftKey, altKey, ctrlKey, metaKey }, applicationKeys) {
  if (metaKey || (shiftKey && (key === 'Tab' || key === 'Insert' || (ctrlKey && /^[a-z]$/i.test(key))))) return undefined
  const modifiers = Number(shiftKey) + 2 * Number(altKey) + 4 * Number(ctrlKey)
  const [letter, number, control] = [letterKeys[key], numberKeys[key], controlKeys[key]]
  if (letter && modifiers) return `${ESC}[1;${modifiers + 1}${letter}`
  if (letter) return ESC + (applicationKeys || key.startsWith('F') ? 'O' : '[') + letter
  if (number) return `${ESC}[${number}${modifiers ? `;${modifiers + 1}` : ''}~`
  if (control) return (altKey ? ESC : '') + control
  // With Ctrl and Alt together, a keyboard with AltGr types text.
  if (ctrlKey && !altKey && /^[ @-_a-z]$/.test(key)) return String.fromCharCode(key.charCodeAt(0) & 0x1f)
  // On a Mac, Option types characters such as [ and @.
  if (altKey && !ctrlKey && /^[a-z0-9.]$/i.test(key)) return ESC + key
  return undefined
}

/**
 * Control characters are dropped, so that pasted text cannot end its own brackets.
 * @param {string} text
 * @param {boolean} bracketed
 */
export function encodePaste(text, bracketed) {
  const typed = text.replace(/\r?\n/g, '\r').replace(/[^\P{Cc}\t\r]/gu, '')
  return bracketed ? `${ESC}[200~${typed}${ESC}[201~` : typed
}
