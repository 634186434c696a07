package boot

// DropCache frees the page cache and the caches of names and inodes. The kernel keeps dirty pages,
// so they are written first.
func (m *Machine) DropCache() error {
	m.Sync()
	return writeSetting("/proc/sys/vm/drop_caches", "3")
}
