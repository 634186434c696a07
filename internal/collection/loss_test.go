package collection

import (
	"slices"
	"testing"
	"time"
)

func TestEveryAuditKeepsWhatALostHostGoesOnUploading(t *testing.T) {
	m := newModel(t, 1, 2)
	m.seed()
	c, lost := &Collector{Cluster: m}, m.hosts[1]
	lost.silent = true
	m.lose(lost)
	for range 3 {
		m.now = m.now.Add(auditInterval)
		m.upload(lost, m.capture(lost, []layerID{m.newLayer(lost, true)}))
		if result := m.pass(c, Options{}); result.Objects > 0 {
			t.Errorf("the pass gave %+v", result)
		}
	}
	clear(m.lost)
	clear(lost.held)
	if result := m.pass(c, Options{}); result.Objects != 9 {
		t.Errorf("once the host could no longer hand in, the pass gave %+v", result)
	}
}

func TestLossesThatOverlapDoNotKeepGarbageForEver(t *testing.T) {
	m := newModel(t, 1, 3)
	m.seed()
	c, first, second := &Collector{Cluster: m}, m.hosts[1], m.hosts[2]
	m.release(m.seed())
	before := m.stored()
	for _, h := range []*host{first, second} {
		m.now, h.silent = m.now.Add(time.Hour), true
		m.lose(h)
		if m.pass(c, Options{}); !slices.Equal(m.stored(), before) {
			t.Errorf("after the loss of %s, %v is left", h.name, m.stored())
		}
	}
	// The second host had answered without the capture.
	delete(m.lost, first.name)
	if m.pass(c, Options{}); len(m.garbage()) > 0 {
		t.Errorf("%v is left", m.garbage())
	}
}
