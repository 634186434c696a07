package assets

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/warren-vm/warren/internal/atomicfile"
	"github.com/warren-vm/warren/internal/machine/assetdir"
)

// release is an archive of Firecracker's.
type release struct {
	version, url, sha256 string
}

// MinFirecracker is the major and minor number of the oldest Firecracker that Warren runs.
var MinFirecracker = [2]int{1, 16}

var (
	pinnedRelease = officialRelease(assetdir.FirecrackerVersion, "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6")

	versionPattern = regexp.MustCompile(`^v(0|[1-9]\d{0,3})\.(0|[1-9]\d{0,3})\.(0|[1-9]\d{0,3})$`)
	digestPattern  = regexp.MustCompile(`^[0-9a-f]{64}$`)
)

func officialRelease(version, sha256 string) release {
	const url = "https://github.com/firecracker-microvm/firecracker/releases/download/%[1]s/firecracker-%[1]s-x86_64.tgz"
	return release{version, fmt.Sprintf(url, version), sha256}
}

// wantedRelease returns the release that the flags name. Without them, it is the one that an earlier
// setup of dir was given, or else the pinned one.
func wantedRelease(dir, version, sha256 string) (release, error) {
	if version != "" || sha256 != "" {
		return parseRelease(version, sha256)
	}
	version, sha256, err := assetdir.ChosenFirecracker(dir)
	if err != nil || version == "" {
		return pinnedRelease, err
	}
	r, err := parseRelease(version, sha256)
	if err != nil {
		return release{}, fmt.Errorf("the release in %s: %w", assetdir.FirecrackerChoice(dir), err)
	}
	return r, nil
}

func parseRelease(givenVersion, sha256 string) (release, error) {
	if givenVersion == "" {
		return release{}, errors.New("--firecracker-sha256 needs --firecracker-version")
	}
	version := "v" + strings.TrimPrefix(givenVersion, "v")
	numbers := versionPattern.FindStringSubmatch(version)
	if numbers == nil {
		return release{}, fmt.Errorf("--firecracker-version is %q, and must be a release such as %s", givenVersion, pinnedRelease.version)
	}
	major, _ := strconv.Atoi(numbers[1])
	minor, _ := strconv.Atoi(numbers[2])
	r := officialRelease(version, strings.ToLower(sha256))
	switch {
	case slices.Compare([]int{major, minor}, MinFirecracker[:]) < 0:
		return release{}, fmt.Errorf("--firecracker-version is %s, and Warren needs v%d.%d.0 or later", version, MinFirecracker[0], MinFirecracker[1])
	case version == pinnedRelease.version && sha256 == "":
		return pinnedRelease, nil
	case sha256 == "":
		return release{}, fmt.Errorf("--firecracker-version %s needs --firecracker-sha256, the SHA-256 of %s", version, r.url)
	case !digestPattern.MatchString(r.sha256):
		return release{}, fmt.Errorf("--firecracker-sha256 is %.80q, and must be 64 hexadecimal digits", sha256)
	case version == pinnedRelease.version && r != pinnedRelease:
		return release{}, fmt.Errorf("--firecracker-sha256 is %s, but that of %s is %s", sha256, version, pinnedRelease.sha256)
	}
	return r, nil
}

// choose makes r the release that hostd starts new guests on. The pinned one leaves no record, so
// that the host follows the pin of a later Warren.
func choose(dir string, r release) error {
	if r.version != pinnedRelease.version {
		return atomicfile.Write(assetdir.FirecrackerChoice(dir), []byte(r.version+" "+r.sha256+"\n"), 0o644)
	}
	if err := os.Remove(assetdir.FirecrackerChoice(dir)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
