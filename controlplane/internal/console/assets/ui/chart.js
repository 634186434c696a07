// Charts of values over time. The plot is an SVG that stretches, and all text is HTML, so nothing is measured.

import { h, svg } from '../lib/dom.js'
import { clock } from '../lib/format.js'

/**
 * @typedef {object} Series
 * @property {string} label
 * @property {string} color The name of a colour in theme.css.
 * @property {(number | undefined)[]} values One for each of the chart's times.
 */

/**
 * @typedef {object} Chart
 * @property {string} label
 * @property {'bars' | 'lines'} kind Bars are stacked.
 * @property {number[]} times In milliseconds, evenly spaced.
 * @property {Series[]} series
 * @property {(value: number) => string} format
 * @property {number} [top] The end of the scale. By default it is a round number above all values.
 * @property {number} [least] The lowest that the default end can be.
 * @property {string} [none] What to say if there are no values.
 */

/** @param {number} value */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value))
  return power * ([1, 2, 4, 6, 8].find((step) => step * power >= value) ?? 10)
}

/**
 * @param {Series[]} series
 * @param {number} i
 */
const sumAt = (series, i) => series.reduce((sum, s) => sum + (s.values[i] ?? 0), 0)

/** @param {Chart} spec */
export function chart({ label, kind, times, series, format, top: fixedTop, least = 1, none }) {
  const highest = Math.max(0, ...(kind === 'bars' ? times.map((_, i) => sumAt(series, i)) : series.flatMap((s) => s.values.map((v) => v ?? 0))))
  const top = fixedTop || roundUp(Math.max(highest, least))
  /** @param {number} value */
  const y = (value) => 100 - 100 * Math.min(1, value / top)
  const marks = series.map((s, n) =>
    svg('g', { style: `color: var(--${s.color})` }, kind === 'bars' ? bars(series.slice(0, n), s, y) : line(s, y, series.length === 1)))
  return h('figure', { class: 'chart', role: 'img', 'aria-label': `${label}. The highest value is ${format(highest)}.` },
    h('div', { class: 'scale' }, [top, top / 2].map((mark) => h('span', {}, (fixedTop || highest > 0) && format(mark))), h('span', {}, '0')),
    h('div', { class: 'plot' },
      svg('svg', { viewBox: `0 0 ${times.length} 100`, preserveAspectRatio: 'none' }, marks),
      h('div', { class: 'columns' }, times.map((at, i) => h('div', {}, tip(at, series, i, format, i > times.length / 2)))),
      highest === 0 && none && h('p', {}, none)),
    h('div', { class: 'times' }, [0, times.length >> 1, times.length - 1].map((i) => h('span', {}, clock(times[i])))),
    h('figcaption', {}, series.map((s) => h('span', {}, swatch(s), s.label))))
}

/** @param {Series} series */
const swatch = (series) => h('i', { class: 'swatch', style: `background: var(--${series.color})` })

/**
 * @param {Series[]} below
 * @param {Series} series
 * @param {(value: number) => number} y
 */
function bars(below, series, y) {
  const shapes = series.values.map((value, i) => (value ? `M${i + 0.14} ${y(sumAt(below, i))}V${y(sumAt(below, i) + value)}h.72V${y(sumAt(below, i))}z` : ''))
  return svg('path', { class: 'bars', d: shapes.join('') })
}

/**
 * A line breaks where values are missing, and a value between two gaps is a dot.
 * @param {Series} series
 * @param {(value: number) => number} y
 * @param {boolean} filled
 */
function line({ values }, y, filled) {
  let [stroke, area, dots] = ['', '', '']
  values.forEach((value, i) => {
    if (value === undefined) return
    const [point, first, last] = [`${i + 0.5} ${y(value)}`, values[i - 1] === undefined, values[i + 1] === undefined]
    stroke += (first ? 'M' : 'L') + point
    area += `${first ? `M${i + 0.5} 100` : ''}L${point}${last ? 'V100z' : ''}`
    if (first && last) dots += `M${point}h0`
  })
  return [filled && svg('path', { class: 'area', d: area }), svg('path', { class: 'line', d: stroke }), svg('path', { class: 'line dots', d: dots })]
}

/**
 * @param {number} at
 * @param {Series[]} series
 * @param {number} i
 * @param {(value: number) => string} format
 * @param {boolean} toLeft
 */
const tip = (at, series, i, format, toLeft) =>
  h('div', { class: toLeft ? 'tip left' : 'tip' }, h('span', { class: 'muted' }, clock(at)), series.map((s) => {
    const value = s.values[i]
    return value !== undefined && h('span', {}, swatch(s), s.label, h('b', {}, format(value)))
  }))
