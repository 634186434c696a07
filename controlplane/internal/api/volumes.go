package api

import (
	"cmp"
	"net/http"
	"regexp"
	"strings"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

const maxVolumeMiB = 16 << 20

// volumeNamePattern is wider than that of other names, because E2B's is.
var volumeNamePattern = regexp.MustCompile(`^[A-Za-z0-9_-]{1,128}$`)

func (a declaredAPI) volumeRoutes() []route {
	return []route{
		{http.MethodPost, "/volumes", user, withBody(a.createVolume)},
		{http.MethodGet, "/volumes", user, a.listVolumes},
		{http.MethodGet, "/volumes/{ref}", user, a.getVolume},
		{http.MethodPut, "/volumes/{ref}", user, withBody(a.updateVolume)},
		{http.MethodDelete, "/volumes/{ref}", user, deleteVolume},
	}
}

func (a e2bAPI) e2bVolumeRoutes() []route {
	return append(a.contentRoutes(),
		route{http.MethodPost, "/volumes", user, a.e2bCreateVolume},
		route{http.MethodGet, "/volumes", user, a.e2bListVolumes},
		route{http.MethodGet, "/volumes/{ref}", user, a.e2bGetVolume},
		route{http.MethodDelete, "/volumes/{ref}", user, deleteVolume},
	)
}

// completeVolume checks a spec, and fills in its default.
func completeVolume(s *client.VolumeSpec) error {
	if !volumeNamePattern.MatchString(s.Name) {
		return invalidf(`the name %.200q must be 1 to 128 letters, digits, "-" and "_"`, s.Name)
	}
	s.SizeMB = cmp.Or(s.SizeMB, client.DefaultVolumeSizeMB)
	return checkRange("size_mb", s.SizeMB, 1, maxVolumeMiB)
}

func createVolume(r request, s client.VolumeSpec) (state.Volume, error) {
	if err := completeVolume(&s); err != nil {
		return state.Volume{}, err
	}
	v, err := r.leader.Volumes.Create(r.Context(), r.team, s.Name, s.SizeMB)
	r.made(v.ID)
	return v, err
}

func listedVolume(v state.Volume) client.Volume {
	return client.Volume{ID: v.ID, Spec: client.VolumeSpec{Name: v.Name, SizeMB: v.SizeMiB}, Host: v.Host, CreatedAt: v.CreatedAt}
}

func wireVolume(v state.Volume) client.Volume {
	w := listedVolume(v)
	w.Token = v.Token
	return w
}

func (a declaredAPI) createVolume(r request, spec client.VolumeSpec) (reply, error) {
	v, err := createVolume(r, spec)
	return reply{http.StatusCreated, wireVolume(v)}, err
}

func (a declaredAPI) listVolumes(r request) (reply, error) {
	return ok(whole(a.Store.View().Volumes().OfTeam(r.team), listedVolume)), nil
}

func (a declaredAPI) getVolume(r request) (reply, error) {
	v, err := a.Store.View().Volumes().Find(r.team, r.param("ref"))
	return ok(wireVolume(v)), err
}

func (a declaredAPI) updateVolume(r request, spec client.VolumeSpec) (reply, error) {
	if err := completeVolume(&spec); err != nil {
		return reply{}, err
	}
	v, err := r.leader.Volumes.Update(r.Context(), r.team, r.param("ref"), spec.Name, spec.SizeMB)
	return ok(wireVolume(v)), err
}

func deleteVolume(r request) (reply, error) {
	return noContent, r.leader.Volumes.Delete(r.Context(), r.team, r.param("ref"))
}

type e2bVolume struct {
	VolumeID string `json:"volumeID"`
	Name     string `json:"name"`
	Token    string `json:"token,omitempty"`
}

func (a e2bAPI) e2bCreateVolume(r request) (reply, error) {
	var spec client.VolumeSpec
	if err := r.decodeFields(fields{"name": &spec.Name}); err != nil {
		return reply{}, err
	}
	v, err := createVolume(r, spec)
	return reply{http.StatusCreated, e2bVolume{v.ID, v.Name, v.Token}}, err
}

func (a e2bAPI) e2bListVolumes(r request) (reply, error) {
	return ok(whole(a.Store.View().Volumes().OfTeam(r.team), func(v state.Volume) e2bVolume { return e2bVolume{VolumeID: v.ID, Name: v.Name} }).Items), nil
}

func (a e2bAPI) e2bGetVolume(r request) (reply, error) {
	v, err := a.Store.View().Volumes().Find(r.team, r.param("ref"))
	return ok(e2bVolume{v.ID, v.Name, v.Token}), err
}

type e2bMount struct {
	Name string `json:"name"`
	Path string `json:"path"`
}

// mapped is nil for an empty slice.
func mapped[From, To any](from []From, f func(From) To) (to []To) {
	for _, v := range from {
		to = append(to, f(v))
	}
	return to
}

func readE2BMount(m e2bMount) state.Mount  { return state.Mount{Name: m.Name, Path: m.Path} }
func e2bMountOf(m state.Mount) e2bMount    { return e2bMount{m.Name, m.Path} }
func readMount(m client.Mount) state.Mount { return state.Mount{Name: m.Volume, Path: m.Path} }
func wireMount(m state.Mount) client.Mount { return client.Mount{Volume: m.Volume, Path: m.Path} }

// checkMounts checks the paths. The leader finds the volumes.
func checkMounts(mounts []state.Mount) error {
	if err := checkRange("the number of volume mounts", len(mounts), 0, hostrpc.MaxMounts); err != nil {
		return err
	}
	for i, m := range mounts {
		if err := checkMountPoint("a volume mount", m.Path); err != nil {
			return err
		}
		for _, other := range mounts[:i] {
			if strings.HasPrefix(m.Path+"/", other.Path+"/") || strings.HasPrefix(other.Path, m.Path+"/") {
				return invalidf("the volume mounts at %.100q and %.100q overlap", other.Path, m.Path)
			}
		}
	}
	return nil
}
