package storage

import "testing"

func TestHostdReachesOnlyTheObjectsOfVolumes(t *testing.T) {
	for key, want := range map[string]bool{
		"volumes/v1.whole": true, "volume-homes/v1.": true,
		"": false, "owner.json": false, "captures/c1": false, "volumes/": false, "volumes/..": false, "volumes/../owner.json": false,
	} {
		if err := checkVolumeKey(key); (err == nil) != want {
			t.Errorf("%q: %v", key, err)
		}
	}
}
