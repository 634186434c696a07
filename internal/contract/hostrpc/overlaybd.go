package hostrpc

import "github.com/warren-vm/warren/internal/contract/rpc"

// LinkImage is served by hostd. It makes a disk-only capture whose blocks stay in a registry as
// overlaybd layers. It has the errors of ResolveImage, and returns as ConvertLayer does.
const LinkImage rpc.Method[LinkRequest, ConvertResult] = "/host/v1/link-image"

// ReadLogin is served by the control plane. It returns a team's stored login, or the zero value. A host
// calls it whenever it connects to the registry of a linked image, and keeps the reply in memory only.
// It is Denied unless the host runs, starts, builds or links something of the team's that reads from there.
const ReadLogin rpc.Method[LoginRef, RegistryLogin] = "/control/v1/read-login"

// LoginRef names a stored login.
type LoginRef struct {
	Team     string `json:"team"`
	Registry string `json:"registry"`
}

// LinkRequest is the argument of LinkImage.
type LinkRequest struct {
	Capture string      `json:"capture"`
	Image   LinkedImage `json:"image"`
	Config  ImageConfig `json:"config"`
}

// LinkedImage says where a disk's blocks are. It is a stored format, and holds no secret.
type LinkedImage struct {
	// Ref names the repository, and the manifest by its digest.
	Ref string `json:"ref"`
	// Team is whose stored login reads it.
	Team   string       `json:"team"`
	Layers []ImageLayer `json:"layers"`
}
