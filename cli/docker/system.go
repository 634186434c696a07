package docker

import (
	"io"
	"net/http"
	"runtime"
	"time"

	"github.com/moby/moby/api/types/build"
	"github.com/moby/moby/api/types/swarm"
	"github.com/moby/moby/api/types/system"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/cli/docker/images"
	"github.com/warren-vm/warren/internal/version"
)

// engineVersion is the first release of Docker with engine.Version. Clients compare it with the least that they need.
const engineVersion = "29.0.0"

func (s *Server) systemRoutes() []engine.Route {
	return []engine.Route{
		{Method: http.MethodGet, Path: "/_ping", Serve: ping},
		{Method: http.MethodHead, Path: "/_ping", Serve: ping},
		{Method: http.MethodGet, Path: "/version", Serve: serveVersion},
		{Method: http.MethodGet, Path: "/info", Serve: s.info},
	}
}

func ping(r *engine.Request) error {
	header := r.W.Header()
	header.Set("Builder-Version", string(build.BuilderV1))
	header.Set("Swarm", string(swarm.LocalNodeStateInactive))
	header.Set("Cache-Control", "no-store")
	header.Set("Content-Type", "text/plain; charset=utf-8")
	_, _ = io.WriteString(r.W, "OK") // fails only if the client has gone
	return nil
}

func serveVersion(r *engine.Request) error {
	return r.JSON(http.StatusOK, system.VersionResponse{
		Platform: system.PlatformInfo{Name: "Warren"}, Version: engineVersion, APIVersion: engine.Version, MinAPIVersion: engine.MinVersion,
		Os: "linux", Arch: images.Architecture, GoVersion: runtime.Version(),
		Components: []system.ComponentVersion{{Name: "Warren", Version: version.String()}},
	})
}

// info gives the team's quota as the machine's size, which is 0 if there is none.
func (s *Server) info(r *engine.Request) error {
	ctx := r.Context()
	key, err := s.api.WhoAmI(ctx)
	if err != nil {
		return err
	}
	team, err := s.api.Team(ctx, key.Team)
	if err != nil {
		return err
	}
	all, err := s.images.All(ctx)
	if err != nil {
		return err
	}
	boxes, err := s.containers.all(ctx)
	if err != nil {
		return err
	}
	info := system.Info{
		ID: "warren-" + key.Team, Name: "warren-" + key.Team, Images: len(all), NCPU: team.Spec.Quota.CPUCount, MemTotal: int64(team.Spec.Quota.MemoryMB) << 20,
		ServerVersion: engineVersion, OperatingSystem: "Warren " + version.String(), OSType: "linux", Architecture: "x86_64",
		Driver: "warren", LoggingDriver: "json-file", CgroupDriver: "none", CgroupVersion: "2", DefaultRuntime: "warren",
		MemoryLimit: true, SwapLimit: true, CPUCfsPeriod: true, CPUCfsQuota: true, IPv4Forwarding: true, LiveRestoreEnabled: true,
		IndexServerAddress: "https://index.docker.io/v1/", SystemTime: time.Now().Format(time.RFC3339Nano),
		Swarm: swarm.Info{LocalNodeState: swarm.LocalNodeStateInactive},
	}
	for _, c := range s.containers.observeAll(ctx, boxes) {
		info.Containers++
		switch state := c.state(); {
		case state.Paused:
			info.ContainersPaused++
		case state.Running:
			info.ContainersRunning++
		default:
			info.ContainersStopped++
		}
	}
	return r.JSON(http.StatusOK, info)
}
