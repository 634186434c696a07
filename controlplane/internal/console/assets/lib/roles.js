// What the key that signed in may do. The server decides; this only keeps the pages from offering what it would refuse.

/** @import { Key } from '../../wire.js' */

/** @type {Key} */
export const me = { team: '', role: 'user' }

export const isOperator = () => me.role !== 'user'
export const isClusterOperator = () => me.team === 'default' && isOperator()
export const isClusterAdmin = () => me.team === 'default' && me.role === 'admin'
