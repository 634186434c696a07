package docker

import (
	"strings"

	"github.com/warren-vm/warren/cli/docker/engine"
	"github.com/warren-vm/warren/cli/docker/images"
)

// refusals lists the routes of the Engine API that are not served, as "METHOD PATH".
var refusals = []struct {
	feature, alternative string
	routes               []string
}{
	{"stream of events", "Wait for a container with docker wait, or list them with docker ps.", []string{"GET /events"}},
	{"figures of disk usage", "`warren team get` shows what the team uses.", []string{"GET /system/df"}},

	{"list of a container's processes", "Run ps with docker exec.", []string{"GET /containers/{name}/top"}},
	{"stream of a container's statistics", "Run top or free with docker exec.", []string{"GET /containers/{name}/stats"}},
	{"list of a container's changed files", "Run find -newer with docker exec.", []string{"GET /containers/{name}/changes"}},
	{"way to change a container's limits", "Create another container with the new ones.", []string{"POST /containers/{name}/update"}},
	{"way to rename a container", "Give it the name when you create it.", []string{"POST /containers/{name}/rename"}},
	{"attach over a WebSocket", "Use the ordinary attach.", []string{"GET /containers/{name}/attach/ws"}},
	{"checkpoints of Docker's kind", "Use docker pause, or `warren snapshot create` with the container's sandbox.", []string{
		"GET /containers/{name}/checkpoints", "POST /containers/{name}/checkpoints", "DELETE /containers/{name}/checkpoints/{checkpoint}",
	}},

	{"images as archives", "Push the image to a registry from a machine with Docker, and pull it here.", []string{
		"POST /images/load", "GET /images/get", "GET /images/{name:.+}/get",
	}},
	{"push, since it keeps images as disks and not as layers", "The team's other endpoints already have the image.", []string{"POST /images/{name:.+}/push"}},
	{"record of an image's layers", "Ask the registry, with a tool such as crane or skopeo.", []string{
		"GET /images/{name:.+}/history", "GET /images/{name:.+}/attestations", "GET /distribution/{name:.+}/json",
	}},
	{"search of registries", "Ask the registry itself.", []string{"GET /images/search"}},
	{"BuildKit daemon", images.UseClassicBuilder, []string{"POST /session", "POST /grpc", "POST /build/cancel"}},
	{"pruning of the build cache", "Cached steps expire after 7 days, or go with docker image prune.", []string{"POST /build/prune"}},

	{"networks between containers", "Publish ports with -p, or run Docker and Compose inside one sandbox.", []string{
		"GET /networks", "GET /networks/{id}", "POST /networks/create", "POST /networks/prune", "DELETE /networks/{id}",
		"POST /networks/{id}/connect", "POST /networks/{id}/disconnect",
	}},
	{"volumes of Docker's kind", "Copy files with docker cp, or see `warren volume`.", []string{
		"GET /volumes", "GET /volumes/{name:.+}", "POST /volumes/create", "POST /volumes/prune", "PUT /volumes/{name:.+}", "DELETE /volumes/{name:.+}",
	}},
	{"plugins", "Run Docker inside a sandbox to use one.", everyMethod("/plugins")},
	{"swarm mode", "The cluster already spreads containers over its hosts.", everyMethod("/swarm", "/nodes", "/services", "/tasks", "/secrets", "/configs")},
}

// everyMethod stands for all the routes at and below the paths.
func everyMethod(paths ...string) (routes []string) {
	for _, path := range paths {
		for _, method := range []string{"GET", "POST", "DELETE"} {
			routes = append(routes, method+" "+path+"{rest:(?:/.*)?}")
		}
	}
	return routes
}

func refusedRoutes() (routes []engine.Route) {
	for _, refusal := range refusals {
		for _, route := range refusal.routes {
			method, path, _ := strings.Cut(route, " ")
			routes = append(routes, engine.Route{Method: method, Path: path, Feature: refusal.feature, Alternative: refusal.alternative})
		}
	}
	return routes
}
