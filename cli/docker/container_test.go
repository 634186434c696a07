package docker

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"testing"

	"github.com/moby/moby/api/types/container"

	"github.com/warren-vm/warren/cli/docker/images"
	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/envd"
	"github.com/warren-vm/warren/testkit/ensure"
)

func TestEveryOptionOfAContainerHasARule(t *testing.T) {
	for typ, rules := range map[reflect.Type]map[string]rule{reflect.TypeFor[container.Config](): configRules, reflect.TypeFor[container.HostConfig](): hostRules} {
		for _, field := range reflect.VisibleFields(typ) {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			if !field.Anonymous && rules[name] == nil && rules[field.Name] == nil {
				t.Errorf("%s.%s has no rule", typ, field.Name)
			}
		}
	}
}

func TestOptionsAreHonouredOrRefusedByName(t *testing.T) {
	for host, want := range map[string]string{
		`null`: "0 0 0 []",
		`{"NetworkMode": "default", "RestartPolicy": {"Name": "no"}, "MemorySwappiness": -1, "OomKillDisable": false, "PidsLimit": 0, "Binds": [ ]}`: "0 0 0 []",
		`{"Privileged": true, "CapAdd": ["ALL"], "SecurityOpt": ["seccomp:unconfined"], "Devices": [{"PathOnHost": "/dev/fuse"}]}`:                   "0 0 0 []",
		`{"memory": 1073741825, "NanoCpus": 4000000000, "CpusetCpus": "0-1,1,7", "StorageOpt": {"size": "20G"}}`:                                     "3 1025 20480 []",
		`{"CpuQuota": 150000}`:                             "2 0 0 [A VM has whole CPUs",
		`{"Memory": 6000000}`:                              "0 128 0 [The container has 128 MiB",
		`{"Binds": ["/src:/src"]}`:                         "HostConfig.Binds: Warren does not support a bind mount of the local path /src",
		`{"Mounts": [{"Type": "volume", "Source": "db"}]}`: `named volumes, such as "db"`,
		`{"NetworkMode": "backend"}`:                       `networks between containers, such as "backend"`,
		`{"RestartPolicy": {"Name": "always"}}`:            "--restart",
		`{"capdrop": ["ALL"]}`:                             "--cap-drop",
		`{"SecurityOpt": ["no-new-privileges"]}`:           "--security-opt",
		`{"Ulimits": [{"Name": "stack", "Soft": 1}]}`:      "--ulimit",
		`{"ExtraHosts": ["me:host-gateway"]}`:              "--add-host",
		`{"Tmpfs": {"tmp": ""}}`:                           "must be absolute",
		`{"Umask": 0}`:                                     "umask",
		`{"Memory": -1}`:                                   "negative",
		`{"FromTheFuture": 1}`:                             "HostConfig.FromTheFuture: Warren does not support this option",
	} {
		n, err := readCreation([]byte(`{"Image": "i", "MacAddress": "", "HostConfig": ` + host + "}"))
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprint(n.sandbox.CPUCount, n.sandbox.MemoryMB, n.sandbox.DiskMB, n.warnings)
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s gives %q, want %q", host, got, want)
		}
	}
}

func TestARuntimeCountsOutsideTheHostConfigToo(t *testing.T) {
	for runtime, accepted := range map[string]bool{"runc": true, "nvidia": false} {
		if _, err := readCreation([]byte(`{"Image": "i", "Runtime": "` + runtime + `"}`)); (err == nil) != accepted {
			t.Errorf("%s gives %v", runtime, err)
		}
	}
}

func TestAContainersSpecIsMergedAndSurvivesAsMetadata(t *testing.T) {
	var img images.Image
	img.Config.Entrypoint, img.Config.Cmd, img.Config.Labels = []string{"init"}, []string{"serve"}, map[string]string{"a": "image", "b": "image"}
	cs := newContainers(&Server{api: ensure.Value(client.New(client.Config{Endpoint: "http://127.0.0.1:1", APIKey: "k"}))})
	for fields, want := range map[string]string{
		`"Cmd": null`:                      "init serve",
		`"Cmd": ["x"]`:                     "init x",
		`"Entrypoint": ["e"]`:              "e",
		`"Entrypoint": []`:                 "serve",
		`"Entrypoint": [""], "Cmd": ["x"]`: "x",
	} {
		n := ensure.Value(readCreation([]byte(`{"Image": "i", "Env": ["TOKEN=secret"], "Labels": {"b": ""}, "StopTimeout": 0, ` + fields + "}")))
		ensure.NoError(t, n.mergeImage(img))
		metadata := ensure.Value(n.metadata())
		c, _ := cs.newBox(client.Sandbox{ID: "i0123456789abcdefghi", Metadata: metadata})
		if got := fmt.Sprint(c.argv(), c.Config.Labels, *c.Config.StopTimeout); got != "["+want+"] map[a:image b:] 0" {
			t.Errorf("%s gives %s, want %s", fields, got, want)
		}
		if strings.Contains(fmt.Sprint(metadata), "secret") || n.sandbox.Env["TOKEN"] != "secret" {
			t.Errorf("the metadata is %v, and the variables are %v", metadata, n.sandbox.Env)
		}
		if id, ok := sandboxIDOf(c.ID); !ok || id != c.Sandbox.ID {
			t.Errorf("%s leads to %q", c.ID, id)
		}
	}
}

func TestAContainerIsReachedThroughAnotherNodeOnceOneHasFailed(t *testing.T) {
	sb := client.Sandbox{ID: "i0123456789abcdefghi", State: client.SandboxRunning, Metadata: ensure.Value(spec{}.metadata())}
	node := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var reply any = sb
		if r.URL.Path == envd.PathEntrypointStatus {
			reply = envd.EntrypointStatus{PID: 7}
		}
		_ = json.NewEncoder(w).Encode(reply)
	})
	first, second := httptest.NewServer(node), httptest.NewServer(node)
	defer second.Close()
	s := ensure.Value(New(Config{Cluster: client.Config{Endpoint: first.URL + "," + second.URL, APIKey: "k"}}))
	defer s.Close()
	c := ensure.Value(s.containers.find(t.Context(), containerID(sb.ID)))
	first.Close()
	if state, err := s.containers.state(t.Context(), c); err != nil || state.Pid != 7 {
		t.Errorf("got %+v and %v", state, err)
	}
}

func TestSignalsHaveLinuxsNumbers(t *testing.T) {
	for text, want := range map[string]envd.Signal{
		"": 15, "9": 9, "usr1": 10, "SIGWINCH": 28, "SYS": 31, "SIGRTMIN": 34, "RTMIN+3": 37, "RTMAX-1": 63, "0": 0, "65": 0, "RTMIN-1": 0, "SIGNONE": 0,
	} {
		if got, err := parseSignal(text, envd.SIGTERM); got != want || (err != nil) != (want == 0) {
			t.Errorf("%q gives %d and %v, want %d", text, got, err, want)
		}
	}
}

func TestDetachKeysAreFoundAcrossReads(t *testing.T) {
	d := detacher{keys: ensure.Value(parseDetachKeys("ctrl-p,q"))}
	first, early := d.filter([]byte("a\x10b\x10\x10"))
	second, found := d.filter([]byte("qz"))
	if passed := string(first) + string(second); passed != "a\x10b\x10" || early || !found {
		t.Errorf("passed %q, and found the keys: %t, then %t", passed, early, found)
	}
}
