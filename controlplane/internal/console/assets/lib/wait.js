/**
 * Waits for a time, and then until the tab is visible, so that a hidden one asks Warren nothing.
 * It returns early if the signal ends.
 * @param {number} ms
 * @param {AbortSignal} signal
 */
export async function rest(ms, signal) {
  await until(AbortSignal.timeout(ms), 'abort', signal)
  while (document.hidden && !signal.aborted) await until(document, 'visibilitychange', signal)
}

/**
 * @param {EventTarget} target
 * @param {string} event
 * @param {AbortSignal} signal
 * @returns {Promise<void>}
 */
function until(target, event, signal) {
  return new Promise((resolve) => {
    const done = () => {
      target.removeEventListener(event, done)
      signal.removeEventListener('abort', done)
      resolve()
    }
    target.addEventListener(event, done)
    signal.addEventListener('abort', done)
    if (signal.aborted) done()
  })
}
