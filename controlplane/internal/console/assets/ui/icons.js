import { svg } from '../lib/dom.js'

// Each is the path of a line drawing of 16 by 16.
const paths = {
  overview: 'M1.5 8.5h3l2-5.5 3 10 2-4.5h3',
  sandboxes: 'M8 1.75 13.5 4.75v6.5L8 14.25l-5.5-3v-6.5zM2.5 4.75 8 7.75l5.5-3M8 7.75v6.5',
  snapshots: 'M2 5h2.5l1.25-2h4.5l1.25 2H14v8H2zM8 6.75a2 2 0 1 0 0 4 2 2 0 0 0 0-4',
  templates: 'M8 2l6 3-6 3-6-3zM2 8l6 3 6-3M2 11l6 3 6-3',
  pools: 'M2.5 2.5h4v4h-4zM9.5 2.5h4v4h-4zM2.5 9.5h4v4h-4zM9.5 9.5h4v4h-4z',
  usage: 'M3 13.5v-4M8 13.5v-11M13 13.5v-7',
  hosts: 'M2 2.5h12v4.5H2zM2 9h12v4.5H2zM4.5 4.75h.1M4.5 11.25h.1',
  folder: 'M1.75 3.5h4.5l1.5 1.75h6.5v7.5H1.75z',
  file: 'M3.5 1.75h5.5l3.5 3.5v9h-9zM9 1.75v3.5h3.5',
  search: 'M7 2.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9M10.5 10.5l3 3',
  chevron: 'M6 4l4 4-4 4',
}

/** @typedef {keyof typeof paths} Icon */

/** @param {Icon} name */
export const icon = (name) => svg('svg', { class: 'icon', viewBox: '0 0 16 16', 'aria-hidden': 'true' }, svg('path', { d: paths[name] }))
