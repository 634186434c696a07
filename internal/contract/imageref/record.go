package imageref

import (
	"crypto/sha256"
	"encoding/base32"
	"encoding/json"
	"strings"
)

// Hash names a layer, a content or a record of the catalog of images. It returns 160 bits, as 32
// lower-case letters and digits. It is a stored format.
func Hash(parts ...any) string {
	encoded, _ := json.Marshal(parts) // they are strings, numbers and maps of strings
	sum := sha256.Sum256(encoded)
	return strings.ToLower(base32.StdEncoding.EncodeToString(sum[:20]))
}

// RecordID returns the ID of the team's record of the image.
func RecordID(team string, ref Ref) string { return "m" + Hash(team, ref.String())[:25] }
