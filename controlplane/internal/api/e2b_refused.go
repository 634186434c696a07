package api

import "net/http"

// refusedRoutes name the features of E2B's that Warren lacks. A 404 would not do: clients read it
// as "no such object", and some calls then return false instead of failing.
func refusedRoutes() (routes []route) {
	for _, feature := range []struct{ path, name string }{
		{"/secrets", "secrets"},
	} {
		refuse := func(r request) (reply, error) {
			return reply{}, statusErrorf(http.StatusBadRequest, "unsupported", "%s %s is not supported: Warren has no %s", r.Method, feature.path, feature.name)
		}
		for _, method := range []string{http.MethodGet, http.MethodPost, http.MethodDelete} {
			routes = append(routes, route{method, feature.path, user, refuse}, route{method, feature.path + "/{ref}", user, refuse})
		}
	}
	return routes
}
