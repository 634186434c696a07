package api

import (
	"cmp"
	"context"
	"encoding/json"
	"math"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/builds"
	"github.com/warren-vm/warren/controlplane/internal/plan"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

// Defaults of E2B's builder.
const (
	e2bBuildCPUs      = 2
	e2bBuildMemoryMiB = 1024
	maxFreeDiskMiB    = 512 << 10
)

func (a e2bAPI) e2bReserveBuild(r request) (reply, error) {
	var name, alias, team string
	var most e2bSize
	want := state.Reservation{Machine: hostrpc.Machine{CPUs: e2bBuildCPUs, MemoryMiB: e2bBuildMemoryMiB}}
	err := r.decodeFields(fields{
		"name": &name, "alias": &alias, "tags": &want.Tags, "teamID": &team,
		"cpuCount": &want.Machine.CPUs, "memoryMB": &want.Machine.MemoryMiB, "minFreeDiskMb": &want.FreeDiskMiB,
		"maxCpuCount": &most.cpus, "maxMemoryMB": &most.memoryMiB,
	})
	if err != nil {
		return reply{}, err
	}
	name, tag, tagged := strings.Cut(strings.TrimPrefix(strings.ToLower(cmp.Or(name, alias)), r.team+"/"), ":")
	if tagged {
		want.Tags = append([]string{tag}, want.Tags...)
	} else if len(want.Tags) == 0 {
		want.Tags = []string{state.DefaultTag}
	}
	want.Tags, err = checkTags(want.Tags)
	if err = cmp.Or(checkTeamID(r, team), checkName(name), err, checkRange("cpuCount", want.Machine.CPUs, 1, maxCPUs),
		checkRange("memoryMB", want.Machine.MemoryMiB, minMemoryMiB, maxMemoryMiB), checkRange("minFreeDiskMb", want.FreeDiskMiB, 0, maxFreeDiskMiB)); err != nil {
		return reply{}, err
	}
	if want.MaxSize, err = most.readMax(want.Machine); err != nil {
		return reply{}, err
	}
	t, buildID, err := r.leader.Builds.ReserveBuild(r.team, name, want)
	r.made(t.ID)
	return reply{http.StatusAccepted, map[string]any{
		"templateID": t.ID, "buildID": buildID, "public": false, "names": e2bNames(t), "aliases": []string{name}, "tags": want.Tags,
	}}, err
}

func (a e2bAPI) e2bGetUploadURL(r request) (reply, error) {
	name := r.param("name")
	if _, err := a.e2bTemplate(r.team, r.param("ref")); err != nil {
		return reply{}, err
	}
	return reply{http.StatusCreated, map[string]any{"present": builds.HasUpload(a.Store.View(), r.team, name), "url": a.uploadURL(r, name)}}, checkUploadName(name)
}

func (a e2bAPI) e2bStartBuild(r request) (reply, error) {
	recipe := state.Recipe{Builder: true}
	var force bool
	var steps, registry json.RawMessage
	err := r.decodeFields(fields{
		"fromImage": &recipe.Image, "fromTemplate": &recipe.From, "fromImageRegistry": &registry,
		"steps": &steps, "startCmd": &recipe.StartCommand, "readyCmd": &recipe.ReadyCommand, "force": &force,
	})
	if err != nil {
		return reply{}, err
	}
	if (recipe.Image == "") == (recipe.From == "") {
		return reply{}, invalidf("a build needs exactly one of fromImage and fromTemplate")
	}
	recipe.From = plainRef(r.team, recipe.From)
	if recipe.Pull.Login, err = e2bLogin(recipe.Image, registry); err != nil {
		return reply{}, err
	}
	if _, err := imageref.Parse(recipe.Image); recipe.Image != "" && err != nil {
		return reply{}, invalidf("fromImage: %v", err)
	}
	recipe.Steps, err = e2bSteps(steps)
	if err = cmp.Or(err, checkCommand("startCmd", recipe.StartCommand), checkCommand("readyCmd", recipe.ReadyCommand)); err != nil {
		return reply{}, err
	}
	return reply{status: http.StatusAccepted}, r.leader.Builds.StartBuild(r.team, plainRef(r.team, r.param("ref")), r.param("id"), recipe, force)
}

// e2bSteps ignores keys that it does not know, since one SDK sends its private ones.
func e2bSteps(data json.RawMessage) (steps []state.Step, _ error) {
	var given []struct {
		Type      string   `json:"type"`
		Args      []string `json:"args"`
		Force     bool     `json:"force"`
		FilesHash string   `json:"filesHash"`
	}
	if data != nil {
		if err := json.Unmarshal(data, &given); err != nil {
			return nil, invalidf("steps must be a list of objects with a type and a list of strings as args")
		}
		if err := checkNulls(data, reflect.TypeOf(given), "steps"); err != nil {
			return nil, err
		}
	}
	for _, s := range given {
		steps = append(steps, state.Step{Type: s.Type, Args: s.Args, Force: s.Force, Files: s.FilesHash})
	}
	if err := plan.CheckSteps(steps); err != nil {
		return nil, invalidf("%v", err)
	}
	return steps, nil
}

// E2B's statuses of a build.
const (
	buildWaiting = "waiting" // for its steps
	buildRunning = "building"
	buildReady   = "ready"
	buildFailed  = "error"
)

func e2bBuildState(b state.Build) string {
	switch {
	case b.ID == "":
		return buildWaiting
	case b.FinishedAt.IsZero():
		return buildRunning
	case b.Failure != "":
		return buildFailed
	}
	return buildReady
}

// buildLogLevel is the level of every line of a build's log.
const buildLogLevel = "info"

type e2bLogEntry struct {
	Timestamp time.Time `json:"timestamp"`
	Level     string    `json:"level"`
	Message   string    `json:"message"`
	Step      string    `json:"step,omitempty"`
}

func (a e2bAPI) e2bBuildStatus(r request) (reply, error) {
	offset, badOffset := queryNumber(r, "logsOffset", math.MaxInt32)
	limit, badLimit := queryNumber(r, "limit", logPage)
	least, badLevel := r.leastLevel()
	if err := cmp.Or(badOffset, badLimit, badLevel); err != nil {
		return reply{}, err
	}
	if least > slices.Index(logLevels, buildLogLevel) {
		limit = 0
	} else if !r.URL.Query().Has("limit") {
		limit = logPage
	}
	// The reservation is read first, since it turns into the build.
	t, err := a.e2bTemplate(r.team, r.param("ref"))
	if err != nil {
		return reply{}, err
	}
	var b state.Build
	entries := []e2bLogEntry{}
	if !slices.ContainsFunc(t.Reservations, func(res state.Reservation) bool { return res.BuildID == r.param("id") }) {
		var tagged state.Template
		if tagged, b, err = a.findBuild(r); err != nil {
			return reply{}, err
		}
		l, err := a.Leader(r.Context())
		if err != nil {
			return reply{}, err
		}
		atOnce, cancel := context.WithCancel(r.Context())
		cancel()
		for _, e := range l.Builds.BuildLog(atOnce, tagged, b, offset, limit) {
			entries = append(entries, e2bLogEntry{e.At, buildLogLevel, e.Text, e.Step})
		}
	}
	status := map[string]any{"templateID": t.ID, "buildID": r.param("id"), "status": e2bBuildState(b), "logs": []string{}, "logEntries": entries}
	if b.Failure != "" {
		status["reason"] = map[string]any{"message": b.Failure, "step": cmp.Or(b.FailedStep, plan.BaseStep), "logEntries": []e2bLogEntry{}}
	}
	return ok(status), nil
}
