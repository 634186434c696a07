package api

import (
	"cmp"
	"net/http"
	"strconv"
	"time"

	"github.com/warren-vm/warren/controlplane/internal/leader/secrets"
	"github.com/warren-vm/warren/controlplane/internal/state"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
)

func (a e2bAPI) e2bSecretRoutes() []route {
	return []route{
		{http.MethodPost, "/secrets", user, a.e2bCreateSecret},
		{http.MethodGet, "/secrets", user, a.e2bListSecrets},
		{http.MethodGet, "/secrets/{ref}", user, a.e2bGetSecret},
		{http.MethodPost, "/secrets/{ref}", user, a.e2bUpdateSecret},
		{http.MethodDelete, "/secrets/{ref}", user, deleteSecret},
	}
}

type e2bSecret struct {
	SecretID              string            `json:"secretID"`
	Name                  string            `json:"name"`
	CurrentVersion        int               `json:"currentVersion"`
	Metadata              map[string]string `json:"metadata"`
	CreatedAt             time.Time         `json:"createdAt"`
	UpdatedAt             time.Time         `json:"updatedAt"`
	RandomizedPlaceholder bool              `json:"randomizedPlaceholder"`
	Placeholder           string            `json:"placeholder,omitempty"`
}

func e2bSecretOf(s state.Secret) e2bSecret {
	if s.Metadata == nil {
		s.Metadata = map[string]string{}
	}
	return e2bSecret{s.ID, s.Name, s.Version, s.Metadata, s.CreatedAt, s.UpdatedAt, s.RandomName != "", hostrpc.Placeholder(s.Reference())}
}

func (a e2bAPI) e2bCreateSecret(r request) (reply, error) {
	var name string
	var randomized bool
	var c secrets.Change
	if err := r.decodeFields(fields{"name": &name, "value": &c.Value, "metadata": &c.Metadata, "randomizedPlaceholder": &randomized}); err != nil {
		return reply{}, err
	}
	s, err := createSecret(r, name, randomized, c)
	return reply{http.StatusCreated, e2bSecretOf(s)}, err
}

func (a e2bAPI) e2bUpdateSecret(r request) (reply, error) {
	var c secrets.Change
	if err := r.decodeFields(fields{"value": &c.Value, "metadata": &c.Metadata}); err != nil {
		return reply{}, err
	}
	if c.Value == "" {
		return reply{}, errNoSecretValue
	}
	s, err := updateSecret(r, c)
	w := e2bSecretOf(s)
	w.Placeholder = "" // as E2B does
	return ok(w), err
}

func (a e2bAPI) e2bGetSecret(r request) (reply, error) {
	include, err := strconv.ParseBool(cmp.Or(r.URL.Query().Get("includePlaceholder"), "true"))
	if err != nil {
		return reply{}, invalidf("includePlaceholder must be true or false")
	}
	s, err := a.Store.View().Secrets().Find(r.team, r.param("ref"))
	w := e2bSecretOf(s)
	if !include {
		w.Placeholder = ""
	}
	return ok(w), err
}

// e2bListSecrets lists by name, so a page's token holds a name in place of an ID.
func (a e2bAPI) e2bListSecrets(r request) (reply, error) {
	p, err := parsePaging(r.URL.Query().Get("limit"), r.URL.Query().Get("nextToken"))
	if err != nil {
		return reply{}, err
	}
	items, token := page(a.Store.View().Secrets().OfTeam(r.team), p.limit,
		func(s state.Secret) bool { return s.Name > p.after.ID },
		func(s state.Secret) state.Position { return state.Position{CreatedAt: s.CreatedAt, ID: s.Name} }, e2bSecretOf)
	return e2bPage(r, items, token), nil
}
