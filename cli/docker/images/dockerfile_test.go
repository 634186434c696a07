package images

import (
	"bytes"
	"encoding/json"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/testkit/ensure"
	it "github.com/warren-vm/warren/testkit/imagetest"
)

func findForTest(name string) (Image, error) {
	record, ok := map[string]client.DockerImage{
		"os:1":  {ID: "sha256:aa", Source: "r.test/os@sha256:aa", Config: json.RawMessage(`{"Env":["PATH=/bin","V=image"],"Cmd":["sh"],"WorkingDir":"/srv"}`)},
		"built": {ID: "sha256:bb", Source: "docker-build-bb"},
		"saved": {ID: "sha256:cc", Source: "docker-commit-cc", Config: json.RawMessage(`{"Env":["A=\"$x\\"],"User":"ann","Shell":["bash","-c"]}`)},
	}[name]
	if !ok {
		return Image{}, client.ErrNotFound
	}
	return fromRecord(record)
}

func TestADockerfileGetsItsImagesSources(t *testing.T) {
	text, _, err := prepareDockerfile(`ARG BASE=nosuch
FROM never-pulled AS unused
FROM --platform=$BUILDPLATFORM \
  $BASE AS tools
FROM saved AS kept
FROM os:1 AS mounted
FROM built
RUN --mount=from=mounted,target=/a --mount=type=cache,target=/b --mount=target=/c,from=built true
COPY --from=tools /a /a
COPY --from=2 /a /a
COPY --chown=1 \
  --from=os:1 /b /b
`, "", map[string]string{"BASE": "os:1"}, findForTest)
	ensure.NoError(t, err)
	if want := `ARG BASE=nosuch
FROM never-pulled AS unused
FROM --platform=$BUILDPLATFORM r.test/os@sha256:aa AS tools

FROM template:docker-commit-cc AS kept
SHELL ["bash","-c"]
ENV A="\"\$x\\"
WORKDIR "/"
USER "ann"
FROM r.test/os@sha256:aa AS mounted
FROM template:docker-build-bb
RUN --mount=from=mounted,target=/a --mount=type=cache,target=/b --mount=target=/c,from=template:docker-build-bb true
COPY --from=tools /a /a
COPY --from=2 /a /a
COPY --chown=1 \
  --from=r.test/os@sha256:aa /b /b
`; text != want {
		t.Errorf("got\n%s\nwant\n%s", text, want)
	}
}

func TestInstructionsChangeTheConfiguration(t *testing.T) {
	const inherited = `"Env":["PATH=/bin","V=image"]`
	for instructions, want := range map[string]string{
		"":                                  `{` + inherited + `,"Cmd":["sh"],"WorkingDir":"/srv"}`,
		"ENTRYPOINT run it":                 `{` + inherited + `,"Entrypoint":["/bin/sh","-c","run it"],"WorkingDir":"/srv"}`,
		"CMD [\"a\"]\nENTRYPOINT [\"b\"]":   `{` + inherited + `,"Entrypoint":["b"],"Cmd":["a"],"WorkingDir":"/srv"}`,
		"SHELL [\"ash\"]\nCMD echo $V":      `{` + inherited + `,"Cmd":["ash","echo $V"],"WorkingDir":"/srv","Shell":["ash"]}`,
		"ARG V\nWORKDIR $V\nUSER ${U:-7}":   `{"User":"7",` + inherited + `,"Cmd":["sh"],"WorkingDir":"/srv/given"}`,
		"ENV PATH=/x:$PATH\nLABEL at=$PATH": `{"Env":["V=image","PATH=/x:/bin"],"Cmd":["sh"],"WorkingDir":"/srv","Labels":{"at":"/x:/bin"}}`,
		"EXPOSE 80-81 53/udp\nFROM first":   `{"ExposedPorts":{"53/udp":{},"80/tcp":{},"81/tcp":{}},` + inherited + `,"Cmd":["sh"],"WorkingDir":"/srv"}`,
	} {
		_, result, err := prepareDockerfile("FROM os:1 AS first\n"+instructions, "", map[string]string{"V": "given"}, findForTest)
		ensure.NoError(t, err)
		if got := string(result.encoded()); got != want {
			t.Errorf("%q: got %s, want %s", instructions, got, want)
		}
	}
	for text, want := range map[string]string{
		"ARG A":                        "no FROM",
		"FROM os:1\nEXPOSE http":       "line 2",
		"FROM os:1\nCOPY --from=0 a b": "earlier stage",
		"FROM nosuch":                  "not found",
	} {
		if _, _, err := prepareDockerfile(text, "", nil, findForTest); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestAContextLeavesOutItsIgnoredDockerfile(t *testing.T) {
	open := func(dockerfile string, app it.Entry) *buildContext {
		archive := it.Tar(app, it.File(".dockerignore", 0o644, ".dockerignore\nci\n"), it.File("./ci/Dockerfile", 0o644, dockerfile))
		c := ensure.Value(readContext(bytes.NewReader(archive), "ci/Dockerfile"))
		t.Cleanup(c.close)
		return c
	}
	app := it.File("app", 0o755, "one")
	touched := app
	touched.ModTime, touched.Uid = time.Unix(2e9, 0), 1000
	first, second := open("FROM a", app), open("FROM b", touched)
	if second.dockerfile != "FROM b" || first.hash != second.hash || first.hash == open("FROM a", it.File("app", 0o755, "two")).hash {
		t.Errorf("got %+v and %+v", first, second)
	}
	var sent bytes.Buffer
	ensure.NoError(t, second.write(&sent))
	if touched.Uid = 0; !bytes.Equal(sent.Bytes(), it.Tar(touched)) {
		t.Errorf("the upload is %q", bytes.ReplaceAll(sent.Bytes(), []byte{0}, nil))
	}
	for _, archive := range []io.Reader{bytes.NewReader(it.Tar(app)), strings.NewReader("FROM a")} {
		if _, err := readContext(archive, "Dockerfile"); err == nil {
			t.Error("a context without a Dockerfile was accepted")
		}
	}
}
