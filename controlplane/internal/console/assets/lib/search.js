// The text of a search by metadata: pairs such as job=7 owner="eval team", with JSON's quotes where they are needed.

const word = String.raw`"(?:[^"\\]|\\.)*"`
const pair = new RegExp(String.raw`^\s*(${word}|[^\s="]+)=(${word}|(?:[^\s"]\S*)?)(?=\s|$)`)

/** @param {string} text */
const unquoted = (text) => (text.startsWith('"') ? String(JSON.parse(text)) : text)

/** @param {string} text */
const quoted = (text) => (/^[^\s="]+$/.test(text) ? text : JSON.stringify(text))

/**
 * Returns the search as the API's metadata parameter. It throws if the text is not all pairs, because to drop a part
 * would find too much.
 * @param {string} text
 */
export function metadataFilter(text) {
  const filter = new URLSearchParams()
  for (let left = text; left.trim() !== ''; ) {
    const match = pair.exec(left)
    if (!match) throw new Error(`“${left.trim()}” is not KEY=VALUE. Put quotes around a value that has spaces.`)
    filter.append(unquoted(match[1]), unquoted(match[2]))
    left = left.slice(match[0].length)
  }
  return filter.toString()
}

/**
 * Returns the search for one pair.
 * @param {string} key
 * @param {string} value
 */
export const searchFor = (key, value) => `${quoted(key)}=${quoted(value)}`
