package state

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"strings"
	"testing"

	"github.com/warren-vm/warren/testkit/ensure"
)

// BenchmarkCreateAndDelete is what every node does for one sandbox, once it has all the records of
// ended ones that it keeps.
func BenchmarkCreateAndDelete(b *testing.B) {
	s := NewStore()
	ensure.NoError(b, s.Apply(AddTemplate{Template{ID: "t", Team: "a", Name: "web", Attempt: Build{ID: "b"}}}))
	ensure.NoError(b, s.Apply(FinishBuild{TemplateID: "t", BuildID: "b", Capture: Capture{ID: "built"}, At: at(0)}))
	n := 0
	pair := func() {
		n++
		sb := sandbox(strings.ToLower(rand.Text()[:20]), Running)
		sb.CreatedAt, sb.Deadline = at(n/100), at(n/100+300)
		for _, c := range []Command{add(sb), DeleteSandbox{"a", sb.ID, sb.CreatedAt}} {
			ensure.NoError(b, s.Apply(ensure.Value(Decode(ensure.Value(Encode(c))))))
		}
	}
	for range MaxEnded {
		pair()
	}
	b.ReportAllocs()
	for b.Loop() {
		pair()
	}
}

func BenchmarkRestoreImages(b *testing.B) {
	const images = 50_000
	snapshot := []byte(`{"version":1}`)
	for i := range images {
		snapshot = fmt.Appendf(snapshot, "\n"+`{"table":"image","record":{"id":"m%03d%022d","team":"default","content":"%032d","layer":"%032[3]d","checked":1798189338000,"used":1798189338}}`, i/50, i, i%1000)
	}
	snapshot = append(snapshot, "\n"+`{"end":true}`...)
	for b.Loop() {
		ensure.NoError(b, NewStore().Restore(bytes.NewReader(snapshot)))
	}
	b.ReportMetric(float64(b.Elapsed())/float64(b.N*images), "ns/image")
}
