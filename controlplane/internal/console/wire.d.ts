// The parts of the API's replies that the console reads. Package client defines them, and package envd those of the guest agent.

type Pairs = Record<string, string>

export interface Page<T> {
  items: T[]
  next_token?: string
  missing?: string[]
}

export interface Key {
  team: string
  name?: string
  role: 'user' | 'operator' | 'admin'
}

export interface Machine {
  cpu_count: number
  memory_mb: number
  disk_mb: number
}

export interface End {
  cause: string
  reason?: string
  at: string
}

/** What a sandbox and its record have in common. */
export interface Listed extends Machine {
  id: string
  team: string
  template_id: string
  template_name?: string
  state: string
  host?: string
  metadata?: Pairs
  created_at: string
  end?: End
}

export interface Sandbox extends Listed {
  access_token?: string
  dozing?: boolean
  auto_pause?: boolean
  deadline?: string
}

export interface SandboxRecord extends Listed {
  parent_id?: string
  running_seconds: number
  cpu_seconds: number
  peak_memory_mb: number
  commands: number
  oom_kills: number
  oom_command?: string
  missing?: string[]
}

export interface LogEntry {
  timestamp: string
  level: string
  message: string
  fields: Partial<Pairs>
}

export interface Metric {
  timestampUnix: number
  cpuUsedPct: number
  memUsed: number
  memTotal: number
  diskUsed: number
  diskTotal: number
}

export interface Snapshot {
  id: string
  name?: string
  metadata?: Pairs
  sandbox_id: string
  policy_id?: string
  disk_only?: boolean
  created_at: string
  expires_at?: string
}

export interface ForkResult {
  sandbox?: Sandbox
  error?: { message: string }
}

export interface LineageNode {
  id: string
  kind: 'sandbox' | 'snapshot'
  state: string
  parent_id?: string
  name?: string
  metadata?: Pairs
  created_at?: string
  end?: End
  has_children: boolean
}

export interface Diff {
  changes: { path: string; change: 'added' | 'changed' | 'deleted'; type: string; size?: number }[]
  truncated?: boolean
}

export interface Build {
  build_id: string
  status: 'building' | 'ready' | 'failed' | 'none'
  failure?: string
  started_at: string
  finished_at?: string
}

export interface Template {
  id: string
  spec: { name: string; from_template?: string; image?: string; dockerfile?: string; run?: string[] }
  effective: Machine & { env?: Pairs; init?: string; start_command?: string; ready_command?: string }
  build: Build
  active_build_id?: string
  updated_at: string
  tags?: Template[]
}

export interface BuildLog {
  lines: string[]
  complete: boolean
}

export interface Pool {
  id: string
  spec: { name: string; template_id: string; warm: number; max_sandboxes?: number; snapshot_policy_id?: string; host_selector?: Pairs }
  status: { ready: number; in_use: number }
}

export interface Policy {
  id: string
  spec: { name: string; interval?: string; keep_last?: number; max_age?: string; pause_after_idle?: string; on_host_loss?: string }
}

export interface Host {
  id: string
  hostname: string
  address: string
  class: { vmm: string; accelerator: string }
  labels?: Pairs
  ready: boolean
  fault?: string
  cordoned?: boolean
  drain?: { done: boolean; sandboxes: number; uploads: number; building?: boolean; blocked?: string }
  lost?: boolean
  cpu_count: number
  memory_mb: number
  memory_available_mb: number
  disk_mb: number
  disk_available_mb: number
  short_of?: string[]
  sandboxes: number
  max_sandboxes: number
}

export interface ActivityStep {
  at: string
  starts: number
  latencies?: Partial<Record<string, { count: number; p50_ms: number; p99_ms: number }>>
  failures?: Record<string, number>
}

export interface Activity {
  counted_since: string
  step_seconds: number
  steps: ActivityStep[]
  total: ActivityStep
  usage: { sandboxes: number; paused_sandboxes: number; cpu_count: number; memory_mb: number }
}

export interface UsageItem {
  key: string
  sandbox_seconds: number
  cpu_seconds: number
  memory_mb_seconds: number
  stored_bytes: number
}

export interface Entry {
  name: string
  path: string
  type?: string
  size?: string
  permissions: string
  owner: string
  modifiedTime: string
  symlinkTarget?: string
}

export interface ProcessEvent {
  start?: { pid: number }
  data?: { pty?: string }
  end?: { status: string }
}
