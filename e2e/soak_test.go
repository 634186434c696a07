package e2e

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/testsize"
)

// soakSamples is the most samples that a soak takes. The first third is its warm-up.
const soakSamples = 30

// soakSlack is how far a quantity may rise between the soak's middle third and its last, by its unit.
var soakSlack = map[string]float64{"memory_mib": 16, "disk_mib": 16, "goroutines": 4, "descriptors": 4, "count": 0}

// TestSoak takes its samples between rounds, with no sandbox left and after a collection, so that
// what it sees is what the rounds have left behind.
func TestSoak(t *testing.T) {
	length := 40 * time.Second
	if text := os.Getenv("WARREN_TEST_SOAK"); text != "" {
		var err error
		if length, err = time.ParseDuration(text); err != nil {
			t.Fatalf("WARREN_TEST_SOAK: %v", err)
		}
	} else {
		testsize.OnlyFull(t, "it takes a minute")
	}
	d := harness.Start(t, harness.Options{Env: []string{"WARREN_METRICS_LISTEN=127.0.0.1:0", "WARREN_LOG_FORMAT=json"}})
	series := map[string][]float64{}
	rounds, samples := 0, 0
	for began := time.Now(); time.Since(began) < length || samples < 3; samples++ {
		for next := time.Now().Add(length / soakSamples); ; {
			rounds++
			if soakRound(t, d, rounds); time.Now().After(next) {
				break
			}
		}
		for name, value := range soakSample(t, d) {
			series[name] = append(series[name], value)
		}
		t.Logf("sample %d, after %d rounds and %s", samples+1, rounds, time.Since(began).Round(time.Second))
	}
	for _, name := range slices.Sorted(maps.Keys(series)) {
		values := series[name]
		t.Logf("%-24s %.0f", name, values)
		if rise, slack := soakRise(values), soakSlack[name[strings.LastIndex(name, " ")+1:]]; rise > slack {
			t.Errorf("%s does not level off: it rose by %.0f, and may by %.0f", name, rise, slack)
		}
	}
}

// soakRise compares the lowest values of the last two thirds. A leak lifts those, and work in the
// background or garbage that is not yet collected does not.
func soakRise(values []float64) float64 {
	third := len(values) / 3
	last, middle := values[len(values)-third:], values[len(values)-2*third:len(values)-third]
	return slices.Min(last) - slices.Min(middle)
}

func TestASoakTellsALeakFromAWarmUpAndFromNoise(t *testing.T) {
	wantEqual(t, "a leak's rise", soakRise([]float64{10, 12, 14, 16, 18, 20, 22, 24, 26}), 6)
	wantEqual(t, "the rise of a noisy plateau", soakRise([]float64{1, 5, 9, 10, 30, 11, 40, 10, 35}), 0)
}

// soakRound takes a sandbox through every operation, and checks that its data follows.
func soakRound(t *testing.T, d *harness.Dev, round int) {
	ctx := harness.Context(t)
	parent := d.Create(t, client.CreateSandboxRequest{})
	const sum = "cat /dev/shm/data ~/data | cksum"
	want := parent.Sh(t, fmt.Sprintf("head -c 1M /dev/urandom >/dev/shm/data && (echo %d; cat /dev/shm/data) >~/data && sync && %s", round, sum))
	_, err := d.Client.Pause(ctx, parent.ID, client.PauseRequest{Quick: round%2 == 0})
	must(t, err)
	_, err = d.Client.Resume(ctx, parent.ID, client.ResumeRequest{TimeoutSeconds: 3600})
	must(t, err)
	children, err := d.Client.Fork(ctx, parent.ID, client.ForkRequest{Count: 2, TimeoutSeconds: 3600})
	must(t, err)
	parent.Delete(t)
	for i, c := range children {
		if c.Error != nil {
			t.Fatalf("round %d: %v", round, c.Error)
		}
		child := d.Attach(t, *c.Sandbox)
		wantEqual(t, "a child's data", child.Sh(t, sum), want)
		if i == 0 { // one is deleted while it is paused
			_, err = d.Client.Pause(ctx, child.ID, client.PauseRequest{})
			must(t, err)
		}
		child.Delete(t)
	}
}

// soakSample returns quantities whose names end in a key of soakSlack.
func soakSample(t *testing.T, d *harness.Dev) map[string]float64 {
	_, err := d.Client.Collect(harness.Context(t))
	must(t, err)
	sample := map[string]float64{}
	for name, n := range restingUsage(t, d) {
		if !strings.HasSuffix(name, " descriptors") {
			name += " count"
		}
		sample[name] = float64(n)
	}
	delete(sample, "veths count") // it includes those of other instances
	number := func(text, pattern string) float64 {
		match := regexp.MustCompile(pattern).FindStringSubmatch(text)
		if match == nil {
			t.Fatalf("nothing matches %q in:\n%s", pattern, text)
		}
		n, err := strconv.ParseFloat(match[1], 64)
		must(t, err)
		return n
	}
	for _, child := range []harness.Child{harness.Server, harness.Hostd, harness.Volumes} {
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", d.PID(t, child)))
		must(t, err)
		sample[string(child)+" memory_mib"] = number(string(status), `RssAnon:\s+(\d+)`) / 1024
	}

	var at struct{ Metrics string }
	addresses, err := os.ReadFile(filepath.Join(d.DataDir, "server", "addresses.json"))
	must(t, err)
	must(t, json.Unmarshal(addresses, &at))
	_, server := harness.Request(t, http.MethodGet, "http://"+at.Metrics+"/metrics", http.Header{}, nil)
	_, host := harness.Request(t, http.MethodGet, "http://"+hostMetricsAddress(t, d)+"/metrics", http.Header{}, nil)
	sample["server goroutines"] = number(server, `\ngo_goroutines (\S+)`)
	sample["hostd goroutines"] = number(host, `\ngo_goroutines (\S+)`)
	sample["volumes goroutines"] = number(host, `\nwarren_host_volume_server_goroutines (\S+)`)

	for _, dir := range []string{"server", "host", "store"} {
		sample[dir+" disk_mib"] = diskMiB(filepath.Join(d.DataDir, dir))
	}
	return sample
}

// diskMiB counts the blocks beneath dir, less the storage server's mount and whatever vanishes meanwhile.
func diskMiB(dir string) (mib float64) {
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		if path == filepath.Join(dir, "mnt") {
			return filepath.SkipDir
		}
		var st syscall.Stat_t
		if syscall.Lstat(path, &st) == nil {
			mib += float64(st.Blocks) / 2048
		}
		return nil
	})
	return mib
}
