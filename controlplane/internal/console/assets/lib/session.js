// Keeps the API key. It lasts as long as a tab of the console is open, and is never in a cookie or an address.
// A new tab asks the others for it, over a channel that only pages of this origin can use.

const item = 'warren.key'
const otherTabs = new BroadcastChannel('warren.session')

/** @typedef {{ask?: true, key?: string, signOut?: true}} Message */

/** @type {(key: string) => void} */
let onOffer = () => {}

otherTabs.onmessage = (/** @type {MessageEvent<Message>} */ { data }) => {
  if (data.ask && apiKey()) otherTabs.postMessage({ key: apiKey() })
  else if (data.key) onOffer(data.key)
  else if (data.signOut && apiKey()) endSession()
}

export const apiKey = () => sessionStorage.getItem(item) ?? ''

/** @param {string} key */
export function keepKey(key) {
  sessionStorage.setItem(item, key)
}

/**
 * Asks the other tabs for their key.
 * @param {(key: string) => void} receive It is not called if none has one.
 */
export function askOtherTabs(receive) {
  onOffer = receive
  otherTabs.postMessage({ ask: true })
}

/**
 * Forgets the key and all that was read with it.
 * @param {string} reason It is shown on the sign-in page.
 */
export function endSession(reason = '') {
  sessionStorage.removeItem(item)
  sessionStorage.setItem('warren.reason', reason)
  location.reload()
}

/** Returns why the last session ended, once. It is undefined in a tab that has not just had one. */
export function takeEndReason() {
  const reason = sessionStorage.getItem('warren.reason') ?? undefined
  sessionStorage.removeItem('warren.reason')
  return reason
}

export function signOut() {
  otherTabs.postMessage({ signOut: true })
  endSession()
}
