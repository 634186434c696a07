package api

import (
	"context"
	"crypto/subtle"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"
	"strings"

	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/rpc"
	"github.com/warren-vm/warren/internal/relay"
)

// contentRoutes take a volume's token. The volume's home does the work.
func (a *api) contentRoutes() (routes []route) {
	for _, rt := range []struct{ method, kind string }{
		{http.MethodGet, "file"}, {http.MethodPut, "file"},
		{http.MethodGet, "dir"}, {http.MethodPost, "dir"},
		{http.MethodGet, "path"}, {http.MethodPatch, "path"}, {http.MethodDelete, "path"},
	} {
		routes = append(routes, route{rt.method, "/volumecontent/{id}/" + rt.kind, anyone, func(r request) (reply, error) {
			if err := a.serveContent(r, rt.kind); err != nil {
				// In this API alone, an error's code is a string.
				e := wireError(err)
				return reply{e.Code, map[string]string{"code": strconv.Itoa(e.Code), "message": e.Message}}, nil
			}
			return reply{}, nil
		}})
	}
	return routes
}

func (a *api) serveContent(r request, kind string) error {
	v, _ := a.Store.View().Volumes().Get(r.param("id"))
	token, _ := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	if v.Phase != state.VolumeReady || subtle.ConstantTimeCompare([]byte(token), []byte(v.Token)) != 1 {
		// Not 404, which clients read as "no such path".
		return statusErrorf(http.StatusUnauthorized, "", "the volume's token is not valid, or the volume was deleted")
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer context.AfterFunc(a.Stopping, cancel)()
	return passToHome(r.w, r.WithContext(ctx), a.Fleet.Transport(v.Host), v, hostrpc.VolumeContentPath+v.ID+"/"+kind)
}

// VolumeRelay serves hostrpc.VolumeRelayPath, for callers that have proved to be hosts.
type VolumeRelay struct {
	Store     *state.Store
	Transport func(host string) http.RoundTripper
}

func (vr VolumeRelay) parse(r *http.Request) (_ state.Volume, session string, ok bool) {
	rest, ok := strings.CutPrefix(r.URL.Path, hostrpc.VolumeRelayPath)
	id, session, _ := strings.Cut(rest, "/")
	if !ok || !hostrpc.IsVolumeName(session) {
		return state.Volume{}, "", false
	}
	v, _ := vr.Store.View().Volumes().Get(id)
	return v, session, v.Phase == state.VolumeReady
}

// Knows reports whether this replica can serve the request, which then needs no leader. Only the
// leader may say that a volume is gone.
func (vr VolumeRelay) Knows(r *http.Request) bool {
	_, _, ok := vr.parse(r)
	return ok
}

func (vr VolumeRelay) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if v, session, ok := vr.parse(r); !ok {
		rpc.WriteError(w, rpc.Errorf(rpc.NotFound, "the volume was deleted"))
	} else if err := passToHome(w, r, vr.Transport(v.Host), v, hostrpc.VolumeCallPath+v.ID+"/"+session); err != nil {
		rpc.WriteError(w, err)
	}
}

// passToHome streams a request to a path of the volume's home, and the reply back. After an error
// nothing has been written.
func passToHome(w http.ResponseWriter, r *http.Request, home http.RoundTripper, v state.Volume, path string) (failure error) {
	const maxErrorBytes = 64 << 10
	r, body := relay.TakeBody(w, r)
	defer body.Close()
	var refusal rpc.Error
	proxy := httputil.ReverseProxy{
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL = &url.URL{Scheme: "https", Host: v.Host, Path: path, RawQuery: p.In.URL.RawQuery}
			// With other headers, a caller could make hostd take this for a guest's traffic.
			p.Out.Host, p.Out.Header = "", http.Header{}
			if ranges := p.In.Header.Get("Range"); ranges != "" {
				p.Out.Header.Set("Range", ranges)
			}
			_ = body.Attach(p.Out) // only a second attempt can fail
		},
		Transport:  home,
		BufferPool: relay.Buffers{},
		ErrorLog:   log.New(io.Discard, "", 0),
		ModifyResponse: func(res *http.Response) error {
			body.BeforeReply()
			if res.StatusCode != http.StatusInternalServerError {
				return nil
			}
			if err := json.NewDecoder(io.LimitReader(res.Body, maxErrorBytes)).Decode(&refusal); err != nil {
				return err
			}
			return &refusal
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			if body.BeforeReply(); refusal.Code == "" {
				err = rpc.Errorf(rpc.Unavailable, "host %s, which serves volume %q, does not answer: %v", v.Host, v.Name, err)
			}
			failure = err
		},
	}
	proxy.ServeHTTP(w, r)
	return failure
}
