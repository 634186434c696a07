package harness

import "testing"

// Restore starts a second cluster from a backup's file, on the same store and networks. It has one
// node and one new host, takes no more, and lasts as long as c.
func (c *Cluster) Restore(t testing.TB, file string) *Cluster {
	t.Helper()
	restored := new(*c)
	restored.Hosts = nil
	defer func() { c.members = restored.members }()
	c.owner.Cleanup(func() {
		for _, h := range restored.Hosts {
			h.Kill(c.owner)
		}
	})
	first := restored.NewNode(t)
	restored.running = first.Running
	c.Warren(t, "cluster", "restore", file, "--data-dir", first.DataDir).OK(t)
	restored.Found(t, first)
	restored.AddHost(t)
	return restored
}
