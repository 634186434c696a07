// Starts the console: it signs in, and then shows the page that the address names.

/** @import { Content } from './lib/dom.js' */
/** @import { Visit } from './lib/router.js' */
/** @import { Section } from './ui/shell.js' */
import { isClusterOperator, me } from './lib/roles.js'
import { hostsPage } from './pages/hosts.js'
import { overviewPage } from './pages/overview.js'
import { poolsPage } from './pages/pools.js'
import { sandboxPage } from './pages/sandbox/page.js'
import { sandboxesPage } from './pages/sandboxes.js'
import { signIn } from './pages/signin.js'
import { snapshotPage, snapshotsPage } from './pages/snapshots.js'
import { templatePage } from './pages/template.js'
import { templatesPage } from './pages/templates.js'
import { usagePage } from './pages/usage.js'
import { empty, heading, link } from './ui/parts.js'
import { runShell } from './ui/shell.js'
import { applyTheme } from './ui/theme.js'

/** @type {(Section & {list: (visit: Visit) => Content, item?: (visit: Visit) => Content})[]} */
const sections = [
  { label: 'Overview', path: [], icon: 'overview', key: 'o', list: overviewPage },
  { label: 'Sandboxes', path: ['sandboxes'], icon: 'sandboxes', key: 's', list: sandboxesPage, item: sandboxPage },
  { label: 'Snapshots', path: ['snapshots'], icon: 'snapshots', key: 'n', list: snapshotsPage, item: snapshotPage },
  { label: 'Templates', path: ['templates'], icon: 'templates', key: 't', list: templatesPage, item: templatePage },
  { label: 'Pools', path: ['pools'], icon: 'pools', key: 'p', list: poolsPage },
  { label: 'Usage', path: ['usage'], icon: 'usage', key: 'u', list: usagePage },
  { label: 'Hosts', path: ['hosts'], icon: 'hosts', key: 'h', list: hostsPage },
]

/** @param {Visit} visit */
function draw(visit) {
  const section = sections.find(({ path }) => path[0] === visit.path[0])
  const page = visit.path.length > 1 ? section?.item : section?.list
  return page?.(visit) ?? [heading('Not found'), empty('The console has no such page', link([], 'Go to the overview'))]
}

applyTheme()
Object.assign(me, await signIn())
runShell(sections.filter(({ list }) => list !== hostsPage || isClusterOperator()), draw)
