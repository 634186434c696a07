package cli_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
)

func TestAnEmptyOrZeroFlagIsNotTakenForItsDefault(t *testing.T) {
	serve(t, func(_ http.ResponseWriter, r *http.Request) { t.Errorf("got %s", r.URL) })
	for args, message := range map[string]string{
		"ls --template=":              "--template is empty",
		"ls --state=":                 "--state is empty",
		"snapshot list --sandbox=":    "--sandbox is empty",
		"key create --team=":          "--team is empty",
		"delete s1 --context=":        "--context is empty",
		"volume create v --size-mb 0": "--size-mb must be at least 1",
		"volume update v --size-mb 0": "--size-mb must be at least 1",
		"build --name a --memory 0":   "--memory must be at least 1",
		"pull a:1 --cpu-count 0":      "--cpu-count must be at least 1",
		"fork s1 -n -1":               "--count must be at least 1",
	} {
		warren(t, "", strings.Fields(args)...).wantFailure(t, 2, message)
	}
	answer(t, http.StatusCreated, "{}")
	if o := warren(t, "", "team", "create", "a", "--max-sandboxes", "0"); o.code != 0 {
		t.Errorf("a 0 that the help explains gives %+v", o)
	}
}

func TestLsAsksForJustWhatItsFlagsSay(t *testing.T) {
	for args, want := range map[string]string{
		"ls --all":                            "state=running%2Cpaused%2Cended",
		"ls --all --state ended":              "state=ended",
		"ls --metadata job=a&b --metadata n=": "metadata=job%3Da%2526b%26n%3D",
	} {
		var got string
		serve(t, func(w http.ResponseWriter, r *http.Request) {
			got = r.URL.RawQuery
			fmt.Fprint(w, `{"items":[]}`)
		})
		if o := warren(t, "", strings.Fields(args)...); o.code != 0 || got != want {
			t.Errorf("%s asks for %q, want %q: %+v", args, got, want, o)
		}
	}
}

func TestPullAndBuildTakeTheSameSizeFlags(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	t.Setenv("HOME", t.TempDir())
	t.Chdir(t.TempDir())
	for _, args := range []string{
		"pull registry.invalid/a:1 --cpu-count 3 --memory-mb 700 --disk-mb 9000",
		"build --name a -f - --cpu-count 3 --memory-mb 700 --disk-mb 9000",
		"build --name a -f - --cpus 3 --memory 700 --disk 9000",
	} {
		var sent []byte
		server := serve(t, func(w http.ResponseWriter, r *http.Request) {
			switch {
			case strings.Contains(r.URL.Path, "/uploads/"):
				fmt.Fprint(w, "{}")
			case r.Method == http.MethodPost:
				sent, _ = io.ReadAll(r.Body)
				fallthrough
			default:
				http.Error(w, `{"code":404,"message":"no such template"}`, http.StatusNotFound)
			}
		})
		o := warren(t, "FROM base", strings.Fields(args)...)
		server.Close()
		for _, want := range []string{`"cpu_count":3`, `"memory_mb":700`, `"disk_mb":9000`} {
			if !strings.Contains(string(sent), want) {
				t.Errorf("%s sent %s, without %s: %+v", args, sent, want, o)
			}
		}
	}
}
