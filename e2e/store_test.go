package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/harness"
	"github.com/warren-vm/warren/testkit/miniotest"
	"github.com/warren-vm/warren/testkit/testsize"
)

const storePrefix = "cluster"

// onS3 is an instance whose store is a MinIO. It is costly to start, so its tests share it.
type onS3 struct {
	*harness.Dev
	minio *miniotest.Server
	// disk is a small file system that holds all of the storage server's own files.
	disk     string
	cacheMiB int
}

func TestStoreOnS3(t *testing.T) {
	testsize.OnlyFull(t, "it starts a second Warren and waits out outages")
	s := &onS3{minio: miniotest.Start(t), disk: t.TempDir(), cacheMiB: testsize.Pick(6, 24)}
	must(t, syscall.Mount("disk", s.disk, "tmpfs", 0, "size=1G"))
	t.Cleanup(func() { must(t, syscall.Unmount(s.disk, syscall.MNT_DETACH)) })
	s.Dev = harness.Start(t, harness.Options{Args: []string{"--store", s.minio.URL(storePrefix)}, Env: s.minio.Env()})
	collect(t, s.Dev)
	onlyBase := s.dataKeys(t)
	template := keeperTemplate(t, s.Dev)

	t.Run("a cold host asks little of a busy store", s.testBusyStore)
	t.Run("a sandbox resumes from S3 alone, through a small cache", s.testSmallCache)
	t.Run("a full disk fails a capture, and the next is right", s.testFullDisk)
	t.Run("outages and cut replies are waited out", s.testShortOutages)
	t.Run("a long outage ends a sandbox", s.testLongOutage)
	t.Run("a damaged chunk is an error, until it is mended", s.testDamage)

	must(t, s.Client.DeleteTemplate(harness.Context(t), template.ID))
	harness.Eventually(t, func() error {
		collect(t, s.Dev)
		if now := s.dataKeys(t); !maps.Equal(now, onlyBase) {
			return fmt.Errorf("with all but `base` deleted the store has %v, and at first it had %v", now, onlyBase)
		}
		return nil
	})
}

// dataKeys lists the store, but for collection's ledger and the working sets.
func (s *onS3) dataKeys(t *testing.T) map[string]int64 {
	keys := s.minio.Keys(t, storePrefix)
	maps.DeleteFunc(keys, func(key string, _ int64) bool {
		return strings.HasPrefix(key, "ledger/") || strings.HasSuffix(key, ".touched")
	})
	return keys
}

// loseLocalData restarts the instance without anything that the storage server had on its disk.
func (s *onS3) loseLocalData(t *testing.T, env ...string) {
	t.Helper()
	s.Stop(t)
	own := filepath.Join(s.DataDir, "host", "volumes")
	must(t, os.RemoveAll(own))
	must(t, os.RemoveAll(s.disk+"/volumes"))
	must(t, os.Mkdir(s.disk+"/volumes", 0o700))
	must(t, os.Symlink(s.disk+"/volumes", own))
	s.Options.Args = []string{"--store", s.minio.URL(storePrefix), "--cache-size", fmt.Sprint(s.cacheMiB, "MiB")}
	s.Options.Env = append(s.minio.Env(), env...)
	s.Resume(t)
}

// cacheBytes is the space that the cache takes on its disk.
func (s *onS3) cacheBytes() (total int64) {
	_ = filepath.WalkDir(s.disk+"/volumes/cache", func(path string, _ fs.DirEntry, _ error) error {
		var st syscall.Stat_t
		if syscall.Lstat(path, &st) == nil {
			total += st.Blocks * 512
		}
		return nil
	})
	return total
}

// readImage reads files of the image that no test has brought into memory.
func readImage(dir string) string {
	return "find " + dir + " -type f -print0 | sort -z | xargs -0 cat | cksum"
}

func (s *onS3) testSmallCache(t *testing.T) {
	k := newKeeper(t, s.Dev, client.CreateSandboxRequest{})
	k.change(t)
	// Ten times the cache, and incompressible.
	noise := fmt.Sprintf("head -c 1M /dev/urandom > /noise.0; for i in $(seq %d); do cat /noise.0; done > /noise; sync", 10*s.cacheMiB)
	const read = "dd if=/noise bs=1M iflag=direct status=none | cksum"
	want := k.Sudo(t, noise+"; "+read)
	k.check(t)
	k.pause(t, client.PauseRequest{WaitDurable: true})
	wantEqual(t, "durable", k.record(t).Durable, true)

	s.loseLocalData(t)
	done, peak := make(chan struct{}), make(chan int64)
	go func() {
		var most int64
		for tick := time.Tick(20 * time.Millisecond); ; most = max(most, s.cacheBytes()) {
			select {
			case <-tick:
			case <-done:
				peak <- most
				return
			}
		}
	}()
	defer func() {
		close(done)
		most := <-peak
		t.Logf("a cache of %d MiB took at most %.2f MiB", s.cacheMiB, float64(most)/(1<<20))
		if most == 0 || most > int64(s.cacheMiB)<<20 {
			t.Error("that is outside its bound")
		}
	}()
	k.resume(t)
	k.check(t)
	wantEqual(t, "the noise", k.Sudo(t, read), want)
}

// testBusyStore logs what one host asks of the store for its first sandbox of a template.
func (s *onS3) testBusyStore(t *testing.T) {
	defer func(small int) { s.cacheMiB = small }(s.cacheMiB)
	s.cacheMiB = 512
	answered := func(mode miniotest.Mode, what string) int64 {
		s.loseLocalData(t)
		s.minio.SetMode(mode)
		defer s.minio.SetMode(miniotest.Up)
		requests, refused, began := s.minio.Requests(), s.minio.Failed(), time.Now()
		sb := s.Create(t, client.CreateSandboxRequest{})
		defer sb.Delete(t)
		sb.Sh(t, "python3 -c 'import json, ssl'")
		requests, refused = s.minio.Requests()-requests, s.minio.Failed()-refused
		t.Logf("%s: %d requests answered and %d refused in %v, %d MiB cached", what, requests-refused, refused, time.Since(began), s.cacheBytes()>>20)
		return requests - refused
	}
	quiet := answered(miniotest.Up, "a quiet store")
	if busy := answered(miniotest.Busy, "a busy store"); busy > quiet/2 {
		t.Error("the busy store was spared too little")
	}
}

func (s *onS3) testFullDisk(t *testing.T) {
	k := newKeeper(t, s.Dev, client.CreateSandboxRequest{})
	k.change(t)
	k.Sudo(t, fmt.Sprintf("yes | head -c %dM > /dev/shm/noise; sync", 4*s.cacheMiB+32)) // more than the storage server can free
	var free syscall.Statfs_t
	must(t, syscall.Statfs(s.disk, &free))
	filler, err := os.Create(s.disk + "/filler")
	must(t, err)
	// The capture gets part of the way.
	must(t, syscall.Fallocate(int(filler.Fd()), 0, 0, int64(free.Bavail)*free.Bsize-2<<20))
	_, err = s.Client.Pause(harness.Context(t), k.ID, client.PauseRequest{})
	must(t, errors.Join(filler.Close(), os.Remove(filler.Name())))
	if err == nil || !strings.Contains(strings.ToLower(err.Error()), "no space left") {
		t.Fatalf("the pause gave %v", err)
	}
	t.Log(err)
	k.change(t)
	k.pause(t, client.PauseRequest{})
	k.resume(t)
	k.check(t)
}

// during runs f while the store fails, and mends the store once it has spoiled some requests.
func (s *onS3) during(t *testing.T, mode miniotest.Mode, f func()) {
	t.Helper()
	before, done := s.minio.Failed(), make(chan struct{})
	s.minio.SetMode(mode)
	var mender sync.WaitGroup
	mender.Go(func() {
		defer s.minio.SetMode(miniotest.Up)
		for tick := time.Tick(10 * time.Millisecond); s.minio.Failed() < before+5; {
			select {
			case <-tick:
			case <-done:
				return
			}
		}
	})
	defer mender.Wait()
	defer close(done)
	f()
	if s.minio.Failed() == before {
		t.Error("the store was not needed")
	}
}

func (s *onS3) testShortOutages(t *testing.T) {
	k := newKeeper(t, s.Dev, client.CreateSandboxRequest{})
	for mode, dir := range map[miniotest.Mode]string{miniotest.Down: "/usr/lib/apt", miniotest.Cut: "/usr/share/ca-certificates"} {
		var got string
		s.during(t, mode, func() { got = k.Sudo(t, readImage(dir)) })
		wantEqual(t, "the files read in an outage", got, k.Sudo(t, "echo 1 > /proc/sys/vm/drop_caches; "+readImage(dir)))
	}
	k.change(t)
	s.during(t, miniotest.Down, func() {
		k.pause(t, client.PauseRequest{})
		k.awaitDurable(t)
	})
	verifyStore(t, s.Dev)
}

func (s *onS3) testLongOutage(t *testing.T) {
	s.loseLocalData(t, "WARREN_STORE_OUTAGE_LIMIT=2s")
	k := newKeeper(t, s.Dev, client.CreateSandboxRequest{})
	s.minio.SetMode(miniotest.Down)
	defer s.minio.SetMode(miniotest.Up)
	if exit, err := k.Agent.Run(harness.Context(t), harness.Script("root", readImage("/usr")), nil, nil); err == nil {
		t.Errorf("a command that cannot read its disk ended with %+v", exit)
	}
	end := k.awaitState(t, client.SandboxEnded).End
	if t.Log(end.Reason); end.Cause != "platform" || !strings.Contains(end.Reason, "store has been unavailable") {
		t.Errorf("the sandbox ended with %+v", end)
	}
}

func (s *onS3) testDamage(t *testing.T) {
	k := newKeeper(t, s.Dev, client.CreateSandboxRequest{})
	k.change(t)
	k.check(t)
	before := s.minio.Keys(t, storePrefix)
	k.pause(t, client.PauseRequest{WaitDurable: true})
	var damaged []string
	whole := map[string][]byte{}
	for key := range s.minio.Keys(t, storePrefix) {
		if _, old := before[key]; !old && strings.HasSuffix(key, ".pack") {
			pack := s.minio.Get(t, storePrefix+"/"+key)
			whole[key] = slices.Clone(pack)
			for i := len(pack) / 2; i < len(pack); i += 1000 {
				pack[i] ^= 1
			}
			s.minio.Put(t, storePrefix+"/"+key, pack)
			damaged = append(damaged, key)
		}
	}
	s.loseLocalData(t)

	report := s.Warren(t, "cluster", "verify")
	if report.Code == 0 || !slices.ContainsFunc(damaged, func(key string) bool { return strings.Contains(report.Stdout, key) }) {
		t.Errorf("with %v damaged, verify gave %+v", damaged, report)
	}
	// The damage is met by the restore, or by the guest afterwards. Neither loses the capture.
	source := k.ID
	if _, err := s.Client.Resume(harness.Context(t), k.ID, client.ResumeRequest{}); err == nil {
		k.Get(t, keeperPort, "/reread")
		end := k.awaitState(t, client.SandboxEnded).End
		if end.Cause != "platform" || !strings.Contains(end.Reason, "damaged") {
			t.Fatalf("the sandbox ended with %+v", end)
		}
		source = end.Reason[strings.LastIndex(end.Reason, " ")+1:]
	} else if !strings.Contains(err.Error(), "damaged") {
		t.Errorf("the resume gave %v", err)
	}
	collect(t, s.Dev)
	for key, pack := range whole {
		s.minio.Put(t, storePrefix+"/"+key, pack)
	}
	if source == k.ID {
		k.resume(t)
		k.check(t)
	} else {
		k.twin(s.Create(t, client.CreateSandboxRequest{Template: source}), k.kept).check(t)
		must(t, s.Client.DeleteSnapshot(harness.Context(t), source))
	}
	k.Delete(t)
}
