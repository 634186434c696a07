package controlplane_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const (
	ecrHost, googleHost = "123456789012.dkr.ecr.eu-west-1.amazonaws.com", "europe-docker.pkg.dev"
	accessKeyID         = "AKIAIOSFODNN7EXAMPLE"
	keyFile             = `{"type":"service_account","private_key":"hush"}`
)

func TestAHostIsToldTheTeamAndTheLastManifests(t *testing.T) {
	c := startCluster(t)
	const ref = "r.test/app:latest"
	seen := make(chan string, 16)
	p := imageOf("v1")
	p.Manifests = [][]byte{[]byte("index"), []byte("manifest")}
	p.OnResolve = func(req hostrpc.ResolveRequest) { seen <- fmt.Sprintf("%s %s", req.Team, req.Manifests) }
	c.store.Publish(ref, p)
	check(t, createIn(c.addTeam("first"), ref))
	check(t, createIn(c.addTeam("second"), ref))
	if got := <-seen + ", " + <-seen; got != "first [], second [index manifest]" {
		t.Errorf("the host was told %s", got)
	}
}

func TestACloudsLoginIsCheckedWhenItIsStored(t *testing.T) {
	c := startCluster(t)
	for _, l := range []struct{ host, username, password, refusal, warning string }{
		{ecrHost, accessKeyID, "hush", "", ""},
		{ecrHost, "AWS", "hush", "", "12 hours"},
		{ecrHost, "ASIAIOSFODNN7EXAMPLE", "hush", "temporary", ""},
		{ecrHost, "robot", "hush", "an access key's ID", ""},
		{ecrHost + ".test", accessKeyID, "hush", "only to ECR", ""},
		{googleHost, "_json_key", keyFile, "", ""},
		{googleHost, "_json_key_base64", "aHVzaA==", "", ""},
		{googleHost, "_json_key", "key.json", "key file", ""},
		{"gcr.io", "oauth2accesstoken", "hush", "", "an hour"},
		{"r.test", "AWS", "hush", "", ""},
	} {
		got, err := c.PutRegistry(c.ctx, l.host, client.RegistryCredentials{Username: l.username, Password: l.password})
		if l.refusal != "" {
			wantError(t, err, client.ErrInvalid, l.refusal)
		} else if err != nil || (got.Warning == "") != (l.warning == "") || !strings.Contains(got.Warning, l.warning) {
			t.Errorf("%s at %s gives %+v, %v", l.username, l.host, got, err)
		}
	}
}

func TestE2BsBuilderLogsInToClouds(t *testing.T) {
	c := startCluster(t)
	body := func(host, login string) string {
		return fmt.Sprintf(`{"fromImage":"%s/app:1","fromImageRegistry":%s}`, host, login)
	}
	aws := `{"type":"aws","awsAccessKeyId":"` + accessKeyID + `","awsSecretAccessKey":"hush","awsRegion":"eu-west-1"}`
	for _, cloud := range []struct {
		host, given string
		want        hostrpc.RegistryLogin
	}{
		{ecrHost, aws, hostrpc.RegistryLogin{Username: accessKeyID, Password: "hush"}},
		{googleHost, fmt.Sprintf(`{"type":"gcp","serviceAccountJson":%q}`, keyFile), hostrpc.RegistryLogin{Username: "_json_key", Password: keyFile}},
	} {
		p := imageOf("os")
		p.Login = cloud.want
		c.store.Publish(cloud.host+"/app:1", p)
		b := c.e2bReserve(`{"name":"web"}`)
		c.want(400, "POST", b.path(), body("r.test", aws))
		c.want(400, "POST", b.path(), body(ecrHost, strings.Replace(aws, "eu-west-1", "us-east-1", 1)))
		c.want(202, "POST", b.path(), body(cloud.host, cloud.given))
		var s e2bStatus
		eventually(t, "the build ends", func() bool { s = c.e2bStatus(b, 0); return s.Status != "building" })
		if s.Status != "ready" {
			t.Errorf("the build from %s is %+v", cloud.host, s)
		}
	}
}
