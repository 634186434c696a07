// Turns numbers and times into text for people.

export const MiB = 2 ** 20

const whole = new Intl.NumberFormat('en-US', { maximumFractionDigits: 0 })
const short = new Intl.NumberFormat('en-US', { maximumSignificantDigits: 3 })
const fixed = new Intl.NumberFormat('en-US', { minimumFractionDigits: 2, maximumFractionDigits: 2 })

/** Gives two decimals, so that a column lines up. @param {number} n */
export const decimal = (n) => fixed.format(n)

/** Gives three digits, or all those of a larger number. @param {number} n */
export const number = (n) => (Math.abs(n) >= 1000 ? whole : short).format(n)

/**
 * @param {number} n
 * @param {string} one
 * @param {string} many
 */
export const count = (n, one, many = one + 's') => `${number(n)} ${n === 1 ? one : many}`

/** @param {number} n */
export function bytes(n) {
  const units = ['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB']
  const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log2(n) / 10)))
  return `${number(n / 1024 ** power)} ${units[power]}`
}

/** @param {number} ms */
export function duration(ms) {
  if (ms < 1000) return `${number(ms)} ms`
  if (ms < 60_000) return `${number(ms / 1000)} s`
  const seconds = Math.round(ms / 1000)
  const minutes = Math.floor(seconds / 60)
  const hours = Math.floor(minutes / 60)
  if (hours === 0) return `${minutes} min ${seconds % 60} s`
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`
}

/** Says how far a time is from now, as in "5 min ago". @param {string} time */
export function relative(time) {
  const ahead = (Date.parse(time) - Date.now()) / 1000
  const seconds = Math.abs(ahead)
  if (seconds < 5) return 'just now'
  const [size, unit] = seconds < 60 ? [1, 's'] : seconds < 3600 ? [60, 'min'] : seconds < 172_800 ? [3600, 'h'] : [86_400, 'd']
  const amount = `${Math.floor(seconds / size)} ${unit}`
  return ahead > 0 ? `in ${amount}` : `${amount} ago`
}

const clockFormat = new Intl.DateTimeFormat(undefined, { timeStyle: 'medium', hourCycle: 'h23' })
const dateFormat = new Intl.DateTimeFormat(undefined, { dateStyle: 'medium', timeStyle: 'medium', hourCycle: 'h23' })

/**
 * @param {Intl.DateTimeFormat} format
 * @param {string | number} time It can come from a guest, and so be anything.
 */
const formatTime = (format, time) => (Number.isNaN(new Date(time).getTime()) ? '' : format.format(new Date(time)))

/** @param {string | number} time */
export const clock = (time) => formatTime(clockFormat, time)

/** @param {string | number} time */
export const dateTime = (time) => formatTime(dateFormat, time)

/** @param {{cpu_count: number, memory_mb: number}} machine */
export const size = (machine) => `${machine.cpu_count} vCPU · ${bytes(machine.memory_mb * MiB)}`

/** @param {unknown} error */
export function message(error) {
  const text = error instanceof Error ? error.message : String(error)
  return text.charAt(0).toUpperCase() + text.slice(1)
}
